"""One codec for each dialect: how its requests, answers and errors are spelled."""
