"""The lock that pins an audit's splits and evaluators, its trial ledger, and card signatures."""
