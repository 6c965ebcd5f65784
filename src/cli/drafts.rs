//! Deletes unfinished output files (drafts) when a signal ends the program.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

use crate::{Destination, Result};

/// Locks the list of drafts. The signal handler waits for this lock before it deletes them and exits.
fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn destination(path: &Path, inputs: &[PathBuf]) -> Result<Destination> {
    static HANDLER: Once = Once::new();
    // Opening a named pipe blocks until it has a reader, so do it without the lock that the signal handler needs.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Destination::new(path, inputs);
    }
    HANDLER.call_once(handle_signals);
    let mut drafts = drafts();
    Destination::new(path, inputs).inspect(|destination| drafts.extend(destination.draft().map(Path::to_owned)))
}

/// Moves all drafts into place while holding the lock, so that a signal cannot interrupt the sequence.
pub(super) fn commit(destinations: impl IntoIterator<Item = Destination>) -> Result<()> {
    let _drafts = drafts();
    destinations.into_iter().try_for_each(Destination::commit)
}

#[must_use = "no draft may be made or committed until the program has ended"]
fn remove_all() -> MutexGuard<'static, Vec<PathBuf>> {
    let drafts = drafts();
    drafts.iter().for_each(|draft| _ = std::fs::remove_file(draft));
    drafts
}

#[cfg(unix)]
fn handle_signals() {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};

    // Handle only the signals whose action is the default. One that is ignored, as under `nohup`, stays ignored.
    let is_fatal = |&signal: &i32| {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads the present one.
        unsafe {
            let mut present: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut present) == 0 && present.sa_sigaction == libc::SIG_DFL
        }
    };
    let fatal = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU].into_iter().filter(is_fatal);
    // SAFETY: no handler is installed. Passing the limit on a file's size then fails as a full disk does.
    unsafe { libc::signal(SIGXFSZ, libc::SIG_IGN) };
    let Ok(mut signals) = signal_hook::iterator::Signals::new(fatal) else { return };
    std::thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        let _drafts = remove_all();
        // Re-raise the signal, so that a calling shell stops its script too. Process 1 ignores that, and exits below.
        if std::process::id() != 1 {
            _ = signal_hook::low_level::emulate_default_handler(signal);
        }
        signal_hook::low_level::exit(128 + signal);
    });
}

#[cfg(not(unix))]
fn handle_signals() {
    _ = ctrlc::set_handler(|| {
        let _drafts = remove_all();
        std::process::exit(130);
    });
}
