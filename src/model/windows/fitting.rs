//! Hands the windows of one chunk to the numeric core, a group and a layout at a time.

use std::{collections::HashMap, ops::Range};

use super::{Run, Windows};
use crate::{
    base::error::Result,
    numeric::drivers::{
        Check,
        windows::{WindowFitter, WindowWorkspace},
    },
    results::tables::Dependent,
};

impl Windows<'_> {
    /// Fits one of the chunks. If more than their estimates is kept, also finds why any are collinear.
    pub fn fit(&self, chunk: Range<usize>) -> Result<(Vec<Run>, Dependent)> {
        let (design, groups, mut dependent) = (self.design, &self.design.values.groups, Dependent::default());
        let (mut batches, mut workspace) = (HashMap::new(), WindowWorkspace::default());
        let run = |group: usize| {
            let all = groups.rows_of(group);
            let rows = all.start.max(chunk.start)..all.end.min(chunk.end);
            let windows = self.clock.windows(all.clone(), rows.clone(), self.forecast);
            let checkpoints = self.checkpoints.get(&group).filter(|_| rows.start > all.start);
            let (mut fits, mut check) = (Vec::new(), None::<Check>);
            for (layout, targets) in design.targets_by_layout(group) {
                if design.is_overfull(layout) {
                    continue;
                }
                let fitter = WindowFitter {
                    batch: batches.entry(layout).or_insert_with(|| design.batch_of(layout)),
                    spec: &self.settings.spec,
                    by_reference: self.by_reference,
                    windows: &windows,
                    decay: self.clock.decay(),
                    min_rows: self.windowing.min_rows,
                    min_start: all.start + usize::from(self.windowing.needs_span),
                    resume: checkpoints.map(|checkpoints| (self.resume_at(group, rows.start), &checkpoints[..])),
                };
                let of_layout = fitter.fit(&targets, &mut workspace, &mut |window, target, dependences| {
                    dependent.insert([group, rows.start + window, target], dependences.into());
                })?;
                if self.settings.check {
                    let reference = WindowFitter { by_reference: true, ..fitter };
                    let compared =
                        Check::between(&of_layout, &reference.fit(&targets, &mut workspace, &mut |_, _, _| ())?);
                    check = Some(
                        check.unwrap_or_default().join(Check { worst_at: (group, compared.worst_at.1), ..compared }),
                    );
                }
                fits.push((layout, of_layout));
            }
            Ok(Run { group, rows, windows, fits, check })
        };
        let runs = (groups.group_of(chunk.start)..=groups.group_of(chunk.end - 1)).map(run).collect::<Result<_>>()?;
        Ok((runs, dependent))
    }
}
