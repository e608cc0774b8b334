# A motor insurer that keeps its tiering scorecard, and orders only the reports that could change a driver's tier.
# It needs no claims outcomes. The points, their columns and the prices are illustrative.
id: quote_no

# Declared by the applicant, and so free.
observed: [years_licensed, annual_miles, vehicle_use]
audit_only: [sex]                 # disagreement is reported for each group

products:
  insurance_score: {price: 1.10, columns: [insurance_score]}
  claims_history: {price: 4.25, columns: [claims_5y]}
  driving_record: {price: 11.00, columns: [violations_3y], required_for: [preferred]}   # no best rate without it
  vehicle_history: {price: 2.50, columns: [title_brand]}

incumbent:
  scorecard: conf/rate-tiers-points.csv   # from the current folder; the model stores a copy
  max_disagreement: 0.01          # at most 1% of drivers get another tier than with every report
  confidence: 0.95
bands:                            # from the lowest score up; a score on a cut-off takes the upper tier
  labels: [non_standard, standard, preferred]
  cutoffs: [480, 570]
  best: preferred
rounds: 3

# A version stores the rules. A night's config may change them, with no new model.
rules:
  driving_record: {max_age_days: 180}
paths: {history: data/history, incoming: data/incoming, model: models/motor, output: runs/motor}
