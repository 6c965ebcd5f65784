//! A progress bar for long runs.

use std::{
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::Progress;

/// Runs `work`, and if it is `shown` and takes a while, draws its progress on standard error.
pub(super) fn with_progress_bar<T>(progress: &Progress, shown: bool, work: impl FnOnce() -> T) -> T {
    if !shown {
        return work();
    }
    let (running, ended) = channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let still_running = |milliseconds| {
                ended.recv_timeout(Duration::from_millis(milliseconds)) == Err(RecvTimeoutError::Timeout)
            };
            if !still_running(500) {
                return;
            }
            let bar = ProgressBar::no_length();
            while still_running(100) {
                let (stage, done, total) = progress.read();
                let template = match total {
                    Some(_) => "{msg:16} {bar:30} {percent:>3}%  {elapsed}",
                    None if done > 0 => "{msg:16} {human_pos} rows  {elapsed}",
                    None => "{msg:16} {elapsed}",
                };
                bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
                bar.update(|state| {
                    state.set_len(total.unwrap_or(done));
                    state.set_pos(done);
                });
                bar.set_message(stage);
            }
            bar.finish_and_clear();
        });
        let _running = running;
        work()
    })
}
