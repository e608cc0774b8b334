# A motor insurer's claim frequency model, which orders reports only where a better price repays them.
# Columns and prices are illustrative.
id: quote_id
label:
  column: claims
  kind: count
  time_on_risk: earned_years      # known only afterwards, and so never an input
  amount: incurred                # all of a policy's claims together; it gives the pure premium
  amount_cap: 100000              # for each claim

# Declared by the applicant, and so free.
observed: [driver_age, years_licensed, vehicle_use, annual_miles, territory, state]
categorical: [territory]          # numbers that are codes
special_values:
  months_since_claim: [999]       # no claim on file
audit_only: [sex]                 # reported on, and never an input

fees:
  vin_lookup: 0.40                # one look-up serves both vehicle reports
products:
  driving_record:
    price: 9.50
    columns: [violations_3y, licence_suspended]
    price_by: {column: state, prices: {CA: 4.10, NY: 9.00, RI: 22.00}}
  claims_history: {price: 3.25, columns: [claims_5y, months_since_claim], blank: no_hit}
  prior_insurance: {price: 2.00, columns: [years_insured, lapse_days], blank: no_hit}
  vehicle_history: {price: 2.50, columns: [title_brand, owners], fee: vin_lookup}
  vehicle_build: {price: 1.10, columns: [power_to_weight, emergency_braking], fee: vin_lookup}

pricing:
  price_elasticity: 4             # a price 1% higher loses 4% of the sales
  conversion: 0.15                # the share of quotes that become policies; or a column with each one's chance
budget:
  per_record: 30.00               # never exceeded
  nightly: 50000                  # the most useful orders go first, and the rest wait

selector: waterfall               # the cheap reports first; a driving record only where it is likely to tell
rounds: 2
monotone: {violations_3y: up, claims_5y: up}
bands: {labels: [preferred, standard, non_standard], cutoffs: [0.04, 0.12]}   # claims a year
reasons: {top: 4, for: [standard, non_standard]}

# A night's config may change these, with no new model.
orders: {review_days: 60, pending_days: 3, retries: 1}
rules:
  driving_record: {eligible: "has_licence", max_age_days: 180}
  claims_history: {max_age_days: 90}
explore: 0.03                     # buy everything for a random 3%, so that the next model can value every report
keep_records: true
paths: {history: data/history, incoming: data/incoming, model: models/motor, output: runs/motor}
