//! Times a job by the clock, and by the CPU time of the host's threads.

use std::time::{Duration, Instant};

use cpu_time::ThreadTime;

use crate::Result;

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub wall: Duration,
    /// The CPU time of the calling thread and the pool's. A driver's own threads do not count, so on a software adapter
    /// this leaves out the shaders.
    pub host: Duration,
}

fn host_time() -> Duration {
    let own = || ThreadTime::now().as_duration();
    let caller = if rayon::current_thread_index().is_none() { own() } else { Duration::ZERO };
    caller + rayon::broadcast(|_| own()).into_iter().sum::<Duration>()
}

pub(super) fn once<T>(run: impl FnOnce() -> Result<T>) -> Result<(T, Timing)> {
    let (host, start) = (host_time(), Instant::now());
    run().map(|result| (result, Timing { wall: start.elapsed(), host: host_time().saturating_sub(host) }))
}

/// The median of each time over some runs.
pub(super) fn median<T>(runs: usize, mut run: impl FnMut() -> Result<T>) -> Result<Timing> {
    let timings = (0..runs).map(|_| Ok(once(&mut run)?.1)).collect::<Result<Vec<_>>>()?;
    let middle =
        |time: fn(&Timing) -> Duration| *Vec::from_iter(timings.iter().map(time)).select_nth_unstable(runs / 2).1;
    Ok(Timing { wall: middle(|timing| timing.wall), host: middle(|timing| timing.host) })
}
