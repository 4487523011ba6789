"""The experts of a mixture, under expert and tensor parallelism: a rank holds some, and runs their tokens."""
