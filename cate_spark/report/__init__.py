"""The pages and the sentences that describe models, evaluations and nights. A page is one file, with no scripts."""
