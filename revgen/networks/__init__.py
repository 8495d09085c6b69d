"""The image networks and their Haar basis. Nothing here depends on the cdf, guidance or loss."""
