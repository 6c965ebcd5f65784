//! A function that is not linear in its parameters, with their starts and bounds.

use std::sync::Arc;

use crate::{
    base::error::{Result, refuse},
    numeric::expression::{Graph, NodeId, Program},
};

/// The most parameters that a curve may have.
pub(crate) const MAX_PARAMETERS: usize = 32;

/// A function of some parameters and of a batch's terms, for [`Batch::curve`](crate::Batch::curve).
#[derive(Clone, Debug)]
pub struct Curve {
    /// Its variable j is the batch's term j, and its parameter j is coefficient j.
    pub(crate) graph: Arc<Graph>,
    pub(crate) root: NodeId,
    pub(crate) variables: usize,
    /// These three have an entry for each parameter. A missing bound is infinite.
    pub(crate) starts: Vec<Start>,
    pub(crate) lower: Vec<f64>,
    pub(crate) upper: Vec<f64>,
}

/// Where the steps begin for one parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    Search,
    Number(f64),
    /// One of the batch's start columns. A group that has no value there is searched.
    Column(usize),
}

/// What a curve's fit minimises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CurveLoss {
    Squares,
    /// Poisson's deviance, with the curve as the mean.
    Poisson,
}

impl Curve {
    /// Without starts or bounds.
    pub(crate) fn of_graph(graph: Graph, root: NodeId, parameters: usize, variables: usize) -> Result<Self> {
        if !(1..=MAX_PARAMETERS).contains(&parameters) {
            refuse!("a curve has from 1 to {MAX_PARAMETERS} parameters, not {parameters}");
        }
        Ok(Self {
            graph: graph.into(),
            root,
            variables,
            starts: vec![Start::Search; parameters],
            lower: vec![f64::NEG_INFINITY; parameters],
            upper: vec![f64::INFINITY; parameters],
        })
    }

    /// What gives its value and then, `with_gradient`, its derivative by each parameter.
    pub(crate) fn program(&self, with_gradient: bool) -> Program {
        let shape = [self.parameters(), self.variables];
        match with_gradient {
            true => Program::with_gradient(&self.graph, shape, self.root),
            false => Program::new(&mut Graph::clone(&self.graph), shape, &[self.root]),
        }
    }

    /// The number of its parameters.
    pub fn parameters(&self) -> usize {
        self.starts.len()
    }
}
