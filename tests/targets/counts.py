from tests.policies import MOTOR, policies


def records(size, seed):
    return policies(size, seed, base=1.0)


def config(folder):
    return MOTOR | {
        "pricing": {"price_elasticity": 4, "conversion": 0.05},
        "selector": "waterfall",
        "rounds": 2,
    }
