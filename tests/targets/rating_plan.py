from cate_spark.cli import demo_insurer


def records(size, seed):
    return demo_insurer.quotes(size, seed).to_pandas().rename(columns={"quote_id": "id"})


def config(folder, **incumbent):
    (folder / "plan.csv").write_text(demo_insurer.RATING_PLAN)
    defaults = {"violations": {"declared": "stated_violations"}, "title_brand": "clean"}
    plan = {
        "rating_plan": str(folder / "plan.csv"),
        "base_rate": 412.1,
        "min_premium": 350,
        "max_leakage": 0.05,
    }
    return {
        "id": "id",
        "incumbent": plan | {"if_not_ordered": defaults} | incumbent,
        "pricing": {"conversion": 0.3},
        "observed": ["age", "territory", "vehicle_age", "channel"],
        "products": {
            "flag": {"price": 0.6, "columns": ["has_violations"]},
            "mvr": {"price": 9, "columns": ["violations"], "blank": "no_hit"},
            "clue": {"price": 3.5, "columns": ["prior_claims"]},
            "vin": {"price": 1.5, "columns": ["title_brand"]},
        },
        "rounds": 2,
    }
