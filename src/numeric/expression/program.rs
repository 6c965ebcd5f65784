//! Some nodes of a graph as a list of instructions, for a back end to interpret or translate.

use super::{Graph, Node, NodeId, Primitive};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub primitive: Primitive,
    pub result: usize,
    pub operands: [usize; 3],
}

/// Its registers are numbered in this order: the parameters, the numbers, the results that are the same in every row,
/// the inputs, and the results that differ from row to row. The last are used again once their value is dead.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub parameters: usize,
    pub numbers: Vec<f64>,
    /// What is computed once for a set of parameters, and what for each row.
    pub once: Vec<Instruction>,
    pub each_row: Vec<Instruction>,
    /// The registers of the inputs.
    pub inputs: std::ops::Range<usize>,
    pub registers: usize,
    /// The register of each output.
    pub outputs: Vec<usize>,
}

impl Program {
    /// For the `outputs` of a graph with so many parameters and variables.
    pub fn new(graph: &mut Graph, [parameters, variables]: [usize; 2], outputs: &[NodeId]) -> Self {
        let inputs = Vec::from_iter((0..variables).map(|index| graph.variable(index)));
        Self::with_inputs(graph, parameters, &inputs, outputs)
    }

    /// The caller supplies the `inputs` for each row. They may be any nodes that vary, and must cover all variables.
    pub fn with_inputs(graph: &Graph, parameters: usize, inputs: &[NodeId], outputs: &[NodeId]) -> Self {
        let order = graph.needed(outputs, inputs);
        let size = order.last().map_or(0, |last| last.0 + 1);
        let (mut register, mut numbers, mut once, mut each_row) = (vec![0; size], Vec::new(), Vec::new(), Vec::new());
        for &id in &order {
            match graph.node(id) {
                Node::Parameter(index) => register[id.0] = index,
                Node::Number(bits) => {
                    register[id.0] = parameters + numbers.len();
                    numbers.push(f64::from_bits(bits));
                }
                _ => {}
            }
        }
        let computed = order.iter().filter_map(|&id| match graph.node(id) {
            Node::Apply(primitive, operands) if !inputs.contains(&id) => Some((id, primitive, operands)),
            _ => None,
        });
        let (varying, uniform): (Vec<_>, Vec<_>) = computed.partition(|(id, ..)| graph.varies(*id));
        let mut registers = parameters + numbers.len();
        for (id, primitive, operands) in uniform {
            once.push(Instruction { primitive, result: registers, operands: operands.map(|id| register[id.0]) });
            (register[id.0], registers) = (registers, registers + 1);
        }
        let input_registers = registers..registers + inputs.len();
        for (id, own) in inputs.iter().zip(input_registers.clone()).filter(|(id, _)| id.0 < size) {
            register[id.0] = own;
        }
        registers = input_registers.end;

        let (mut last_reader, mut free) = (vec![None; size], Vec::new());
        varying.iter().for_each(|(id, _, operands)| operands.iter().for_each(|read| last_reader[read.0] = Some(*id)));
        outputs.iter().for_each(|output| last_reader[output.0] = None);
        for (id, primitive, operands) in varying {
            for read in operands {
                if register[read.0] >= input_registers.end && last_reader[read.0].take_if(|last| *last == id).is_some()
                {
                    free.push(register[read.0]);
                }
            }
            register[id.0] = free.pop().unwrap_or(registers);
            registers = registers.max(register[id.0] + 1);
            each_row.push(Instruction {
                primitive,
                result: register[id.0],
                operands: operands.map(|id| register[id.0]),
            });
        }
        let outputs = outputs.iter().map(|id| register[id.0]).collect();
        Self { parameters, numbers, once, each_row, inputs: input_registers, registers, outputs }
    }

    /// For the value of `root` and then its derivative by each parameter.
    pub fn with_gradient(graph: &Graph, [parameters, variables]: [usize; 2], root: NodeId) -> Self {
        let mut graph = graph.clone();
        let gradient = Vec::from_iter((0..parameters).map(|parameter| graph.derivative(root, parameter)));
        Self::new(&mut graph, [parameters, variables], &[&[root], &gradient[..]].concat())
    }
}
