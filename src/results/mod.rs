//! From fits to tables, files and the report.

pub(crate) mod cautions;
pub(crate) mod output;
pub(crate) mod report;
pub(crate) mod saved;
pub(crate) mod summary;
pub(crate) mod tables;
