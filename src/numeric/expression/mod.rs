//! Arithmetic in parameters and variables: one graph with exact derivatives, and the back ends that evaluate it.

mod derivatives;
mod extended;
mod graph;
mod lowering;
mod operations;
mod program;
mod vectors;
mod wgsl;

pub(crate) use graph::{Graph, Node, NodeId, Primitive};
pub(crate) use operations::{Function, Operator};
pub(crate) use program::{Instruction, Program};
pub(crate) use vectors::{Registers, TILE, VectorTile};
pub(crate) use wgsl::{wgsl_number, wgsl_primitives};
