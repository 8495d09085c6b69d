"""The paper's systems, and the figures and the table of `revgen paper`."""
