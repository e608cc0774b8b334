# A lender of small instalment loans. The portfolio and its prices are made up.
id: application_id
label: {column: defaulted, positive: 1}

# On the application form, and so free.
observed: [employment, years_of_credit, stated_income, loan_amount, years_at_address]
special_values:
  months_since_late: [-7]     # never late: a level of its own, not a quantity
audit_only: [sex]             # reported on, and never an input

fees:
  bank_link: 1.50             # paid once, whichever of its two products is bought
products:
  bureau: {price: 3.50, columns: [bureau_score, months_since_late, card_utilisation]}
  cash_flow: {price: 3.00, columns: [income_volatility, overdraft_days], fee: bank_link}
  income_check: {price: 1.25, columns: [verified_income_share], fee: bank_link}
  rent_history: {price: 2.75, columns: [late_rent_payments, phone_plan]}
  identity: {price: 0.80, columns: [identity_risk]}
  social_score: {price: 2.50, columns: [social_rank]}

budget:
  per_record: 16.00           # never exceeded; exploring needs room for everything
decision:
  exposure: loan_amount       # the two costs are per unit of this column
  false_negative: 0.60        # lent, and not repaid
  false_positive: 0.12        # the margin on a good loan that was declined

classifier: {name: boosting, trees: 60, leaves: 15, learning_rate: 0.3}   # a small one, for a small table
