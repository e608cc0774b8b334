# An insurer that decides which applications to refer to an underwriter. Columns and prices are illustrative.
id: application_no
label: {column: outcome, positive: [early_claim, rescinded]}

# Declared by the applicant, and so free.
observed: [sum_assured, term_years, occupation_code, smoker, declared_bmi, channel]
categorical: [occupation_code]    # numbers that are codes
special_values:
  months_since_claim: [999]       # no claim on file
audit_only: [sex, ethnicity]      # reported on, and never inputs

fees:
  nurse_visit: 45.00              # one blood draw serves every panel
products:
  driving_record: {price: 9.50, columns: [violations_3y, licence_suspended]}
  claims_history: {price: 6.25, columns: [claims_5y, months_since_claim]}
  prescriptions: {price: 14.00, columns: [prescription_score]}
  lipid_panel: {price: 12.00, columns: [ldl, hdl, triglycerides], fee: nurse_visit}
  liver_panel: {price: 11.00, columns: [alt, ggt], fee: nurse_visit}
  glucose_panel: {price: 8.00, columns: [hba1c], fee: nurse_visit}

budget:
  per_record: 110.00              # never exceeded
  average: 35.00                  # the expected bill per application
  nightly: 50000                  # the most useful orders go first, and the rest wait
decision:
  exposure: sum_assured           # the two costs are per unit of this column
  false_negative: 0.05            # a bad risk, accepted on standard terms
  false_positive: 0.002           # a good risk, lost or delayed by referral

selector: waterfall               # the cheap reports first; a visit only where it could change the decision
rounds: 2

# A night's config may change these, with no new model.
orders: {review_days: 60, pending_days: 14, retries: 1}
rules:
  driving_record: {eligible: "has_licence", max_age_days: 180}
  claims_history: {max_age_days: 90}
  prescriptions: {eligible: "medical_consent"}
  lipid_panel: {eligible: "medical_consent", required: "sum_assured > 1000000"}
  liver_panel: {eligible: "medical_consent"}
  glucose_panel: {eligible: "medical_consent"}
gates: {max_reject_share: 0.005}
paths: {history: data/history, incoming: data/incoming, model: models/life, output: runs/life}
