//! Labels: one identity, order and spelling in every role and format.
