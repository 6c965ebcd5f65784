//! How much memory a job may take.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use crate::base::{
    error::{Result, refuse},
    message::{Spell, opt},
};

/// The fixed part of the allowed peak: a job may take 1.25 times its limit plus this many bytes.
const FIXED_MARGIN: usize = 80_000_000;

/// The part of [`FIXED_MARGIN`] that is reserved for data whose size does not depend on the number of rows.
pub(crate) const SPARE: usize = 24 << 20;

/// This many bytes are assumed to be free, so that small jobs need not query the operating system.
const ASSUMED_FREE: usize = 16 << 20;

/// The approximate size of one thread's buffers while a table is read or written.
const THREAD_BYTES: usize = 24 << 20;

/// The bytes that a job may hold. The default is looked up only once it matters.
#[derive(Clone, Debug)]
pub(crate) struct Limit(OnceLock<usize>);

impl Limit {
    pub fn new(given: Option<usize>) -> Self {
        Self(given.map_or_else(OnceLock::new, OnceLock::from))
    }

    pub fn get(&self) -> usize {
        *self.0.get_or_init(half_of_free_memory)
    }

    pub fn allows(&self, bytes: usize) -> bool {
        (self.0.get().is_none() && bytes <= ASSUMED_FREE) || bytes <= self.get()
    }

    /// Refuses to go on unless `what`, which cannot be cut into parts, leaves half of the limit for the rows.
    pub fn require<S: Spell>(&self, bytes: usize, what: impl FnOnce() -> S) -> Result<()> {
        let needed = bytes.saturating_sub(SPARE).saturating_mul(2);
        if !self.allows(needed) {
            let [needed, limit] = [needed, self.get()].map(|bytes| bytes.div_ceil(1_000_000));
            let what = what();
            refuse!("{} allows {limit} MB, and at least {needed} MB are needed for {}", opt("memory"), what);
        }
        Ok(())
    }

    /// The bytes to read at a time from a table with `columns` columns. It grows with them, since each array has a
    /// fixed overhead.
    pub fn piece_bytes(&self, columns: usize) -> usize {
        (self.get() / 16).clamp(1 << 20, 32 << 20).max(512 * columns)
    }

    /// The number of items, of `bytes` each and at most `wanted`, that one chunk of a pipeline may hold within the
    /// limit.
    pub fn in_chunk(&self, wanted: usize, bytes: usize) -> usize {
        let held = super::parallel::items_held().saturating_mul(bytes).max(1);
        match self.allows(wanted.saturating_mul(held).saturating_sub(SPARE).saturating_mul(4)) {
            true => wanted,
            false => (self.get() / 4 + SPARE) / held,
        }
    }

    /// The most threads whose buffers stay within the limit's margin.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the command chooses its threads"))]
    pub fn most_threads(&self) -> usize {
        2 + self.get() / 4 / THREAD_BYTES
    }
}

/// Half of what the machine, the process's control groups and its resource limits have left.
pub(crate) fn half_of_free_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let rooms = [Some(system.available_memory() as usize), cgroup_headroom(Path::new("/")), rlimit_headroom()];
    let free = rooms.into_iter().flatten().min().unwrap_or_default();
    (free / 2).min(free.saturating_sub(FIXED_MARGIN) / 5 * 4).max(ASSUMED_FREE)
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

/// The smallest headroom among the process's control groups and their ancestors. The page cache does not count as used,
/// since the kernel drops it first.
fn cgroup_headroom(root: &Path) -> Option<usize> {
    let read = |path: PathBuf| fs::read_to_string(path).ok();
    let (groups, mounts) = (read(root.join("proc/self/cgroup"))?, read(root.join("proc/self/mountinfo"))?);
    let in_mount = |mount: &str| {
        let (places, kind) = mount.split_once(" - ")?;
        let (controller, limits, uses) = match kind.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => ("", &["memory.max", "memory.high"][..], ["anon", "shmem"]),
            ["cgroup", _, options] if options.split(',').any(|option| option == "memory") => {
                ("memory", &["memory.limit_in_bytes"][..], ["total_rss", "total_shmem"])
            }
            _ => return None,
        };
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        })?;
        // A container's mount shows only its own branch.
        let mut places = places.split(' ').skip(3);
        let (branch, top) = (places.next()?, root.join(places.next()?.trim_start_matches('/')));
        let room = |group: &Path| {
            let folder = top.join(group);
            let limit = limits.iter().filter_map(|name| read(folder.join(name))?.trim().parse::<usize>().ok()).min()?;
            let counts = read(folder.join("memory.stat")).unwrap_or_default();
            Some(limit.saturating_sub(uses.iter().filter_map(|name| field(&counts, name)).sum()))
        };
        own.strip_prefix(branch).unwrap_or(Path::new("")).ancestors().filter_map(room).min()
    };
    mounts.lines().filter_map(in_mount).min()
}

/// The headroom under `ulimit -v` and `-d`. Memory that the allocator has mapped but not used counts as free.
#[cfg(unix)]
fn rlimit_headroom() -> Option<usize> {
    let limits = [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call writes one `rlimit`.
        let found = unsafe { libc::getrlimit(resource, &raw mut limit) } == 0;
        usize::try_from(limit.rlim_cur).ok().filter(|_| found && limit.rlim_cur != libc::RLIM_INFINITY)
    });
    limits.iter().flatten().next()?;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let [all, data, used] = ["VmSize:", "VmData:", "RssAnon:"].map(|name| 1024 * field(&status, name).unwrap_or(0));
    let taken = [all.saturating_sub(data) + used, used];
    limits.into_iter().zip(taken).filter_map(|(limit, taken)| Some(limit?.saturating_sub(taken))).min()
}

#[cfg(not(unix))]
fn rlimit_headroom() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    fn room(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in [("proc/self/cgroup", groups), ("proc/self/mountinfo", mounts)].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
        }
        super::cgroup_headroom(root.path())
    }

    #[test]
    fn the_tightest_enclosing_cgroup_counts() {
        let second = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw\n";
        let files = [
            ("cg/a/memory.max", "1000\n"),
            ("cg/a/memory.stat", "anon_thp 7\nanon 300\nfile 600\nshmem 50\n"),
            ("cg/a/b/memory.max", "max\n"),
            ("cg/a/b/c/memory.max", "900\n"),
            ("cg/a/d/memory.high", "100\n"),
        ];
        let found = ["0::/a/b/c\n", "0::/a/d\n", "0::/\n"].map(|groups| room(groups, second, &files));
        assert_eq!(found, [Some(650), Some(100), None]);

        let first = "36 30 0:31 /box /cg/cpu rw - cgroup cgroup rw,cpu\n35 30 0:30 /box /cg/memory rw - cgroup cgroup rw,memory\n";
        let files = [
            ("cg/memory/memory.limit_in_bytes", "5000\n"),
            ("cg/memory/memory.stat", "rss 1\ntotal_rss 1000\n"),
            ("cg/memory/loose/memory.limit_in_bytes", "9223372036854771712\n"),
            ("cg/memory/tight/memory.limit_in_bytes", "2000\n"),
        ];
        let found =
            ["loose", "tight"].map(|own| room(&format!("5:cpu:/x\n4:memory:/box/{own}\n0::/\n"), first, &files));
        assert_eq!(found, [Some(4000), Some(2000)]);
    }
}
