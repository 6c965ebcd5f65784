//! Cuts blocks into packets, each one thread's work, and gathers packets into submissions.

use std::{collections::VecDeque, ops::Range};

use super::{
    Kernel, Uploaded,
    job::{Load, Tiling, segment_rows, stride},
    resident::DesignOffset,
};
use crate::numeric::{
    batch::{Block, Parts, Reader, segments},
    moments::CrossProducts,
};

/// Packets in a full submission: enough to keep many threads busy.
const PACKETS: usize = 64;

/// What is sent for each segment.
#[derive(Clone, Copy)]
pub(crate) enum Upload<'a> {
    /// Terms and targets.
    Everything(Kernel),
    /// Only terms, which stay in the GPU's memory. Nothing is read back.
    Design(Kernel),
    /// Only targets, which have no missing values. Only XᵀY is read back.
    Targets(&'a Uploaded),
    /// Targets, and the square roots of the weights, by which the GPU multiplies the resident design.
    Weights(&'a Uploaded),
}

impl<'a> Upload<'a> {
    pub(super) fn design(self) -> Option<&'a Uploaded> {
        match self {
            Self::Everything(_) | Self::Design(_) => None,
            Self::Targets(design) | Self::Weights(design) => Some(design),
        }
    }

    pub(super) fn kernel(self) -> Kernel {
        match self {
            Self::Everything(kernel) | Self::Design(kernel) => kernel,
            Self::Targets(design) | Self::Weights(design) => design.kernel,
        }
    }

    pub(super) fn tiling(self, terms: usize) -> Tiling {
        Tiling {
            terms,
            wanted: if matches!(self, Self::Targets(_)) { CrossProducts::WithTargets } else { CrossProducts::All },
        }
    }

    /// The columns beside the terms that the shader sees, for so many targets.
    pub(super) fn right_columns(self, targets: usize) -> usize {
        targets + usize::from(matches!(self, Self::Weights(_)))
    }

    pub(super) fn load(self, terms: usize, targets: usize, rows: usize) -> Load {
        let (right, tiling) = (self.right_columns(targets), self.tiling(terms));
        let tiles = if let Self::Design(_) = self { 0 } else { tiling.tiles(right) };
        Load {
            segments: 1,
            sent: stride(rows) * (right + if self.design().is_some() { 0 } else { terms }),
            held: stride(rows) * (right + tiling.held_terms()),
            tiles,
            products: 4 * tiles * rows,
        }
    }
}

/// Some rows of one part.
pub(super) struct SegmentRows {
    pub part: usize,
    pub rows: Range<usize>,
}

/// Consecutive segments of one block.
#[derive(Default)]
pub(super) struct Packet {
    pub pieces: Vec<SegmentRows>,
    pub load: Load,
    /// The buffer of a resident design that holds their terms.
    pub buffer: usize,
}

pub(super) struct BlockPlan {
    pub block: Block,
    pub parts: Parts,
    pub packets: Vec<Packet>,
}

impl BlockPlan {
    /// `terms` counts the design's, which `reader` does not hold if it is resident.
    pub fn new(block: Block, reader: &mut Reader<'_>, upload: Upload<'_>, terms: usize) -> Self {
        let mut parts = Parts::default();
        if block.targets.len() > 1 {
            block.open(reader);
        }
        parts.find(&block, reader);
        let mut packets = vec![Packet::default()];
        for (index, part) in parts.iter().enumerate() {
            for rows in segments(reader.batch.rows_of(part.group), segment_rows(terms)) {
                let load = upload.load(terms, part.targets.len(), rows.len());
                let DesignOffset { buffer, .. } =
                    upload.design().map(|design| design.place(part.group, rows.start)).unwrap_or_default();
                let last = packets.len() - 1;
                let open = &packets[last];
                if !open.pieces.is_empty()
                    && (open.buffer != buffer || !open.load.plus(load).fits(PACKETS, Load::LIMIT))
                {
                    packets.push(Packet::default());
                }
                let last = packets.len() - 1;
                packets[last].pieces.push(SegmentRows { part: index, rows });
                packets[last].load += load;
                packets[last].buffer = buffer;
            }
        }
        Self { block, parts, packets }
    }
}

/// A packet and its place in a submission.
#[derive(Clone, Copy)]
pub(super) struct PlacedPacket<'a> {
    pub plan: &'a BlockPlan,
    pub packet: &'a Packet,
    pub ends_block: bool,
    /// The load of the packets before it.
    pub start: Load,
}

pub(super) struct SubmissionPlan<'a> {
    pub packets: Vec<PlacedPacket<'a>>,
    pub load: Load,
    pub buffer: usize,
}

/// Every packet, in order and not yet placed.
pub(super) fn packets(plans: &[BlockPlan]) -> VecDeque<PlacedPacket<'_>> {
    let all = plans.iter().flat_map(|plan| {
        let placed = move |(index, packet)| PlacedPacket {
            plan,
            packet,
            ends_block: index + 1 == plan.packets.len(),
            start: Load::default(),
        };
        plan.packets.iter().enumerate().map(placed)
    });
    all.collect()
}

impl<'a> SubmissionPlan<'a> {
    /// Takes the first of the `waiting` packets, and those after it that fit in `limit`.
    pub fn take(waiting: &mut VecDeque<PlacedPacket<'a>>, limit: Load) -> Option<Self> {
        let first = waiting.pop_front()?;
        let mut plan = Self { packets: vec![first], load: first.packet.load, buffer: first.packet.buffer };
        while let Some(&next) = waiting.front()
            && next.packet.buffer == plan.buffer
            && plan.load.plus(next.packet.load).fits(1, limit)
        {
            plan.packets.push(PlacedPacket { start: plan.load, ..next });
            plan.load += next.packet.load;
            waiting.pop_front();
        }
        Some(plan)
    }
}
