//! The kind of robust error that one part's fits get, with the clusters among its usable rows.

use hashbrown::HashMap;

use super::{Batch, Columns, Part, Reader, segments};
use crate::numeric::spec::Errors;

/// A kind of sandwich covariance, for the usable rows of one part.
pub(crate) enum Scheme {
    Hc0,
    Hc1,
    Hc2,
    Hc3,
    /// One clustering, or two and then their intersection.
    Clustered(Vec<Clustering>),
    NeweyWest(Option<usize>),
    Cr2(Clustering),
    Ar1,
}

impl Scheme {
    /// `None` for classical errors.
    #[inline]
    pub fn new(kind: Errors, batch: &Batch<'_>, part: Part<'_>) -> Option<Self> {
        Some(match kind {
            Errors::Classical => return None,
            Errors::Hc0 => Self::Hc0,
            Errors::Hc1 => Self::Hc1,
            Errors::Hc2 => Self::Hc2,
            Errors::Hc3 => Self::Hc3,
            Errors::Clustered => Self::Clustered(number_clusters(batch, part, batch.clusters.as_ref()?)),
            Errors::NeweyWest(lags) => Self::NeweyWest(lags),
            Errors::Cr2 => Self::Cr2(number_clusters(batch, part, batch.clusters.as_ref()?).pop()?),
            Errors::Ar1 => Self::Ar1,
        })
    }

    /// The one or two ways in which the rows are clustered, if they are.
    pub fn ways(&self) -> &[Clustering] {
        match self {
            Self::Clustered(clusterings) => &clusterings[..clusterings.len().min(2)],
            Self::Cr2(clustering) => std::slice::from_ref(clustering),
            Self::Hc0 | Self::Hc1 | Self::Hc2 | Self::Hc3 | Self::NeweyWest(_) | Self::Ar1 => &[],
        }
    }

    /// The smallest number of clusters in any direction.
    pub fn clusters(&self) -> Option<usize> {
        self.ways().iter().map(|clustering| clustering.count).min()
    }

    pub fn needs_leverage(&self) -> bool {
        matches!(self, Self::Hc2 | Self::Hc3)
    }
}

pub(crate) struct Clustering {
    /// Each usable row's cluster, from zero.
    pub of_row: Vec<u32>,
    pub count: usize,
    /// −1 for the intersection of two clusterings, which their sum counts twice.
    pub sign: f64,
}

impl Clustering {
    fn new(codes: impl ExactSizeIterator<Item = u64>, sign: f64) -> Self {
        let mut known = HashMap::<u64, u32, foldhash::fast::FixedState>::with_capacity_and_hasher(
            codes.len().min(64),
            Default::default(),
        );
        let mut last = None;
        let number = |code: u64| match last {
            Some((same, number)) if same == code => number,
            _ => {
                let next = known.len() as u32;
                last.insert((code, *known.entry(code).or_insert(next))).1
            }
        };
        Self { of_row: codes.map(number).collect(), count: known.len(), sign }
    }
}

/// One clustering for each column of `codes`, and after two their intersection.
fn number_clusters(batch: &Batch<'_>, part: Part<'_>, codes: &Columns<'_>) -> Vec<Clustering> {
    let mut reader = Reader::new(batch, part.targets[0]..part.targets[0] + 1);
    let (mut usable, mut values) = (Vec::new(), Vec::new());
    let mut columns: Vec<Vec<u64>> =
        (0..codes.width()).map(|_| Vec::with_capacity(batch.rows_of(part.group).len())).collect();
    for rows in segments(batch.rows_of(part.group), 2048).filter(|rows| !rows.is_empty()) {
        reader.load(rows.clone());
        reader.usable(part.targets[0], rows.clone(), &mut usable);
        values.resize(codes.width() * rows.len(), 0.0);
        codes.0.read(0..codes.width(), rows.clone(), &mut values);
        for (column, values) in columns.iter_mut().zip(values.chunks_exact(rows.len())) {
            column.extend(values.iter().zip(&usable).filter(|(_, usable)| **usable).map(|(code, _)| code.to_bits()));
        }
    }
    let mut clusterings: Vec<Clustering> =
        columns.into_iter().map(|codes| Clustering::new(codes.into_iter(), 1.0)).collect();
    if let [first, second] = &clusterings[..] {
        let pairs = first.of_row.iter().zip(&second.of_row).map(|(&a, &b)| u64::from(a) << 32 | u64::from(b));
        clusterings.push(Clustering::new(pairs, -1.0));
    }
    clusterings
}
