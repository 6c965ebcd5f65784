//! Where results are written, and what is left when that fails.
