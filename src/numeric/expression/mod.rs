//! Arithmetic in parameters and variables: one graph with exact derivatives, and the back ends that evaluate it.

mod derivatives;
mod extended;
mod graph;
mod lowering;
mod operations;
mod program;
mod vectors;

pub(crate) use graph::{Graph, Node, NodeId, Primitive};
pub(crate) use operations::{Function, Operator};
pub(crate) use program::{Instruction, Program};
pub(crate) use vectors::{Registers, TILE};
