//! Hands the windows of one chunk to the numeric core, a group and a layout at a time.

use std::{collections::HashMap, ops::Range};

use super::{WindowRun, Windows};
use crate::{
    base::error::Result,
    numeric::{
        device::Device,
        drivers::{
            Check,
            windows::{WindowFitter, WindowWorkspace},
        },
    },
    results::tables::Dependent,
};

impl Windows<'_> {
    /// Fits one of the chunks. If more than their estimates is kept, also finds why any are collinear.
    pub fn fit(&self, chunk: Range<usize>) -> Result<(Vec<WindowRun>, Dependent)> {
        let (design, groups, mut dependent) = (self.design, &self.design.values.groups, Dependent::default());
        let (mut batches, mut workspace) = (HashMap::new(), WindowWorkspace::default());
        let run = |group: usize| {
            let all = groups.rows_of(group);
            let rows = all.start.max(chunk.start)..all.end.min(chunk.end);
            let (origins, windows) = self.bounds.windows(all.clone(), rows.clone(), self.forecast);
            let (mut fits, mut check, mut places) = (Vec::new(), None::<Check>, vec![None; design.targets()]);
            for (layout, targets) in design.targets_by_layout(group) {
                if design.is_overfull(layout) || windows.is_empty() {
                    continue;
                }
                let checkpoints = self.checkpoints.get(&(group, layout)).filter(|_| rows.start > all.start);
                let fitter = WindowFitter {
                    batch: &batches.entry(layout).or_insert_with(|| design.batch_of(layout)).select_targets(&targets),
                    spec: &self.settings.spec,
                    solver: &self.solver,
                    windows: &windows,
                    decay: self.bounds.decay(),
                    min_rows: self.windowing.min_rows,
                    min_start: all.start + usize::from(self.windowing.needs_span),
                    resume: checkpoints.map(|checkpoints| (self.resume_at(group, rows.start), &checkpoints[..])),
                };
                let of_layout = fitter.fit(&mut workspace, &mut |window, position, dependences| {
                    dependent.insert([group, origins[window], targets[position]], dependences.into());
                })?;
                if self.settings.check {
                    let reference = WindowFitter { solver: &self.solver.on(Device::Reference), ..fitter };
                    let compared = Check::between(&of_layout, &reference.fit(&mut workspace, &mut |_, _, _| ())?);
                    let compared = Check { worst_at: (group, targets[compared.worst_at.1]), ..compared };
                    check = Some(check.unwrap_or_default().join(compared));
                }
                (0..).zip(&targets).for_each(|(position, &target)| places[target] = Some((fits.len(), position)));
                fits.push(of_layout);
            }
            Ok(WindowRun { group, rows, origins, windows, fits, places, check })
        };
        let runs = (groups.group_of(chunk.start)..=groups.group_of(chunk.end - 1)).map(run).collect::<Result<_>>()?;
        Ok((runs, dependent))
    }
}
