"""How each of torch's operations becomes nodes. `lower` has the table of them."""
