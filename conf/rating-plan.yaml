# A motor insurer that charges its filed rates exactly, and orders a report only where it finds more than it costs.
# Columns, rates and prices are illustrative.
id: quote_id
incumbent:
  rating_plan: conf/rating-plan-relativities.csv
  base_rate: 412.00
  min_premium: 350.00
  if_not_ordered:                 # any factor that is not named here takes its cheapest level
    violations: {declared: stated_violations}
    prior_claims: {declared: stated_claims}
    title_brand: clean
  max_leakage: 0.01               # the most that may be mis-rated, as a share of the premium with every report
pricing: {conversion: 0.15}       # the share of quotes that become policies; or a column with each one's chance

observed: [age, territory, vehicle_age, channel]   # the channel is not rated, but shows whose statements to check
products:
  violation_flag: {price: 0.60, columns: [has_violations]}   # not rated either: it shows whose record to order
  driving_record:
    price: 9.00
    columns: [violations]
    blank: no_hit                 # rated at the level `missing`
    price_by: {column: state, prices: {CA: 4.10, RI: 22.00}}
  claims_history: {price: 3.50, columns: [prior_claims]}
  vehicle_history: {price: 1.50, columns: [title_brand]}
rounds: 2

# A night's config may change these, with no new model.
rules:
  driving_record: {eligible: "has_licence", max_age_days: 180}
explore: 0.03                     # order everything for a random 3%, which goes on testing the ceiling
keep_records: true
paths: {history: data/history, incoming: data/incoming, model: models/motor, output: runs/motor}
