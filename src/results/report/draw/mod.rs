//! Charts and type. Their look is in `report.css`.
//!
//! A chart's marks are an SVG that stretches to any width, and its labels are HTML on top. So text keeps its size.

pub(super) mod axis;
pub(super) mod charts;
pub(super) mod text;
pub(super) mod time;
