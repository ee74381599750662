"""Rules that work on whole matrices, such as Muon and SOAP."""
