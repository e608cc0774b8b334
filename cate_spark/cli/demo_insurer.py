"""The demo's made-up motor insurer: its quotes, its filed rating plan and its config.

Young drivers have most of the violations, and old cars most of the branded titles. Applicants state their violations
and claims, and some understate them. A cheap flag says whether a driving record holds anything at all.
"""

from __future__ import annotations

import json

import numpy as np
import pyarrow as pa

RATING_PLAN = """\
factor,level,relativity
age,<25,1.60
age,25-64,1.00
age,65+,1.10
territory,rural,0.90
territory,suburban,1.00
territory,urban,1.25
vehicle_age,0-3,1.15
vehicle_age,4-11,1.00
vehicle_age,12+,0.85
violations,0,1.00
violations,1,1.20
violations,2+,1.55
violations,missing,1.10
prior_claims,0,1.00
prior_claims,1,1.25
prior_claims,2+,1.60
prior_claims,missing,1.00
title_brand,clean,1.00
title_brand,rebuilt,1.30
title_brand,missing,1.00
"""


def config(plan_file: str) -> str:
    """Returns the YAML config under which the rating plan in `plan_file` sets the premiums."""
    return f"""\
# A motor insurer that keeps its filed rates. The quotes, the plan and the prices are made up.
id: quote_id
incumbent:
  rating_plan: {json.dumps(plan_file, ensure_ascii=False)}
  base_rate: 412.00
  min_premium: 350.00
  if_not_ordered:
    violations: {{declared: stated_violations}}
    prior_claims: {{declared: stated_claims}}
    title_brand: clean
  max_leakage: 0.02           # of the premium, certified at 95% confidence
pricing: {{conversion: 0.15}}   # the share of the quotes that become policies

observed: [age, territory, vehicle_age, channel]
products:
  violation_flag: {{price: 0.60, columns: [has_violations]}}   # not rated: it shows whose record to order
  driving_record: {{price: 9.00, columns: [violations], blank: no_hit}}
  claims_history: {{price: 3.50, columns: [prior_claims]}}
  vehicle_history: {{price: 1.50, columns: [title_brand]}}
rounds: 2
"""


def quotes(size: int, seed: int, first_id: int = 1) -> pa.Table:
    """Returns quotes with every report."""
    rng = np.random.default_rng(seed)
    age, vehicle_age = rng.integers(18, 80, size), rng.integers(0, 20, size)
    is_online, territory = rng.random(size) < 0.4, rng.choice(["rural", "suburban", "urban"], size)
    violations = rng.poisson(np.where(age < 30, 0.6, 0.12))
    claims = rng.poisson(np.where(territory == "urban", 0.35, 0.12))
    is_rebuilt = rng.random(size) < np.where(vehicle_age >= 12, 0.15, 0.005)
    understates = rng.random(size) < np.where(is_online, 0.7, 0.15)
    return pa.table(
        {
            "quote_id": np.arange(first_id, first_id + size),
            "age": age,
            "territory": territory,
            "vehicle_age": vehicle_age,
            "channel": np.where(is_online, "online", "agent"),
            "stated_violations": violations * ~understates,
            "stated_claims": claims * ~understates,
            "has_violations": np.where(violations > 0, "yes", "no"),
            "violations": pa.array(violations, mask=rng.random(size) < 0.02),
            "prior_claims": claims,
            "title_brand": np.where(is_rebuilt, "rebuilt", "clean"),
        }
    )
