"""Networks for images. They map tensors to tensors, and know no cdf, guidance or loss."""
