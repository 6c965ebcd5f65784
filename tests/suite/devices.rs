//! `manyfit devices` and `manyfit bench`.
