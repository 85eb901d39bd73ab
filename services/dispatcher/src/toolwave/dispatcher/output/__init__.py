"""What tools print: collecting it, fitting it to an allowance, and keeping the rest."""
