"""`aliquot why`."""
