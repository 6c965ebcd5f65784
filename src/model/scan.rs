//! Runs a scan: cuts groups and candidates into jobs, in the order of the table's rows.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::options::Settings;
use crate::{
    base::{
        error::{Result, refuse},
        memory::Limit,
        message::opt,
        parallel::{items_held, pipeline, spread},
    },
    data::design::Design,
    numeric::{
        batch::segments,
        device::screen::WholeScan,
        drivers::{
            Solver,
            scans::{
                MissingnessPattern, ScanProblem, ScanRequest, ScanResults, ScanTest, ScreenedBlock,
                missingness_patterns,
            },
        },
    },
    results::{
        summary::Summary,
        tables::{CHUNK_CELLS, Chunks, Consumer, Families, ScanTable},
    },
};

/// A scan with no more rows than this is made at once and kept. A longer one is made as it is written.
const KEPT_ROWS: usize = 1 << 20;

/// The bytes that a row takes while it is written: as a test, as Arrow and as text.
pub(super) const ROW_BYTES: usize = 400;

/// The rows in a chunk of the table.
const CHUNK_ROWS: usize = CHUNK_CELLS / 10;

/// Groups with fewer products than this are scanned whole, several in a job.
const JOB_PRODUCTS: usize = 1 << 25;

pub(crate) struct Scan {
    solver: Solver,
    families: Families,
    whole: WholeScan,
    limit: Limit,
    kept: Option<Kept>,
}

struct Kept {
    /// Its statuses and check are in the summary.
    results: ScanResults,
    summary: Summary,
    max_p: Option<f64>,
}

/// A group's problems, each with its missingness patterns.
type PreparedGroup<'a> = Vec<(ScanProblem<'a>, Vec<MissingnessPattern>)>;

fn patterns<'a, 'b>(
    ready: &'a PreparedGroup<'b>,
) -> impl Iterator<Item = (&'a ScanProblem<'b>, &'a MissingnessPattern)> {
    ready.iter().flat_map(|(problem, patterns)| patterns.iter().map(move |pattern| (problem, pattern)))
}

/// What each pattern's screen, if it has one, has found of a block of candidates.
type Screened = Vec<Option<ScreenedBlock>>;

enum Job<'a> {
    Groups(Range<usize>),
    Candidates(Arc<PreparedGroup<'a>>, Arc<Screened>, Range<usize>),
}

impl Job<'_> {
    fn last_group(&self) -> usize {
        match self {
            Self::Groups(groups) => groups.end.saturating_sub(1),
            Self::Candidates(ready, ..) => ready[0].0.group,
        }
    }
}

/// A scan under way.
#[derive(Clone, Copy)]
struct Run<'a> {
    design: &'a Design,
    request: ScanRequest<'a>,
    families: &'a Families,
    candidates: usize,
    /// The most pairs in a job, unless one candidate has more. After a screen, the second counts those that pass.
    max_pairs: usize,
    max_passing: usize,
    limit: &'a Limit,
}

impl Scan {
    pub fn new(solver: &Solver, design: &Design, settings: &Settings) -> Result<Self> {
        solver.executor.require_device()?;
        let (groups, columns) = (&design.values.groups, design.candidates().width() * design.candidate_width());
        let rows: usize = (0..groups.len()).map(|group| groups.rows_of(group).len()).sum();
        let whole = WholeScan::new(rows as f64 * columns as f64 * design.targets() as f64);
        let limit = settings.reading.limit();
        let mut scan = Self { solver: solver.clone(), families: Families::default(), whole, limit, kept: None };
        let (run, limit) = (scan.run(design, settings), &scan.limit);
        // A quarter of the limit, for a vector that doubles as it grows.
        let (rows, bytes) = (run.pairs().saturating_mul(design.candidate_width()), 8 * size_of::<ScanTest>());
        let room = if limit.allows(rows.min(KEPT_ROWS) * bytes) { KEPT_ROWS } else { limit.get() / bytes };
        // A part of a larger table is asked for its rows only once.
        let max_p = run.request.max_p;
        if design.plan.roles.partial || rows as f64 * max_p.unwrap_or(1.0) > room as f64 / 2.0 {
            return Ok(scan);
        }
        let (mut all, mut summary, count) = (ScanResults::default(), Summary::default(), AtomicUsize::new(0));
        let jobs = run.jobs().take_while(|_| count.load(Relaxed) <= room);
        let keep = |results: ScanResults| {
            summary.absorb(Summary::of_scan(design, &results));
            (0..).zip(results.unlisted).for_each(|(term, tests)| all.count_unlisted(term, tests));
            all.tests.extend(results.tests);
            count.store(all.tests.len(), Relaxed);
            Ok(())
        };
        pipeline(jobs, |job| run.run_job(job?), keep)?;
        scan.kept = (all.tests.len() <= room).then_some(Kept { results: all, summary, max_p });
        Ok(scan)
    }

    /// The summary, if the scan's results were kept in memory.
    pub fn summary(&self) -> Option<&Summary> {
        self.kept.as_ref().map(|kept| &kept.summary)
    }

    fn run<'a>(&'a self, design: &'a Design, settings: &'a Settings) -> Run<'a> {
        let (Settings { spec, check, .. }, max_p) = (settings, settings.reporting.max_p);
        // Size jobs by the expected fraction of hits. Under an explicit memory limit, assume that every pair is a hit.
        let hit_fraction = max_p.map_or(1.0, |max_p| (4.0 * max_p).clamp(1.0 / 64.0, 1.0));
        let reserved_fraction = if settings.reading.memory.is_some() { 1.0 } else { hit_fraction };
        let wanted = (CHUNK_ROWS.max(6 * design.targets()) as f64 / hit_fraction.powi(2)) as usize;
        let candidates = design.candidates().width();
        let wanted = wanted.min(design.values.groups.len().saturating_mul(candidates * design.targets()));
        let bytes = (design.candidate_width() as f64 * ROW_BYTES as f64 * reserved_fraction) as usize;
        let max_pairs = self.limit.in_chunk(wanted, bytes);
        Run {
            design,
            request: ScanRequest { solver: &self.solver, spec, max_p, check: *check, whole: Some(&self.whole) },
            families: &self.families,
            candidates,
            max_pairs,
            max_passing: CHUNK_ROWS.max(6 * design.targets()).min((max_pairs as f64 * reserved_fraction) as usize),
            limit: &self.limit,
        }
    }

    /// Hands the table `coefficients` to `consume`, and returns the summary of its fits, unless [that](Self::summary) was known.
    pub fn emit(&self, design: &Design, settings: &Settings, consume: Consumer<'_>) -> Result<Summary> {
        let table = ScanTable::new(design, &self.families, &settings.reporting);
        if let Some(Kept { results, max_p, .. }) = &self.kept {
            // A lower limit is applied later, as to any table.
            if let Some(own) = max_p.filter(|own| settings.reporting.max_p.is_none_or(|most| most > *own)) {
                refuse!(
                    "this scan has kept only the rows with a p-value up to {own}; for a higher {}, scan again",
                    opt("max_p")
                );
            }
            let rows = settings.reading.limit().in_chunk(CHUNK_ROWS.min(results.tests.len()), ROW_BYTES).max(1);
            let parts =
                results.tests.chunks(rows).map(|tests| (tests, &[][..])).chain([(&[][..], &results.unlisted[..])]);
            let last = design.values.groups.len().saturating_sub(1);
            consume(Chunks::new(Default::default(), parts, &|(tests, unlisted)| table.chunk(tests, unlisted, last))?)?;
            return Ok(Summary::default());
        }
        design.values.verify(None)?;
        let (run, summary) = (self.run(design, settings), Mutex::new(Summary::default()));
        let make = |job: Result<Job<'_>>| {
            let (last, results) = job.and_then(|job| Ok((job.last_group(), run.run_job(job)?)))?;
            let own = Summary::of_scan(design, &results);
            summary.lock().unwrap_or_else(PoisonError::into_inner).absorb(own);
            table.chunk(&results.tests, &results.unlisted, last)
        };
        consume(Chunks::new(Ok(Job::Groups(0..0)), run.jobs(), &make)?)?;
        Ok(summary.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<'a> Run<'a> {
    fn pairs(self) -> usize {
        self.design.values.groups.len().saturating_mul(self.candidates).saturating_mul(self.design.targets())
    }

    /// A large group is prepared when its first job is taken, and freed with its last.
    fn jobs(self) -> impl Iterator<Item = Result<Job<'a>>> + Send {
        let (groups, targets) = (&self.design.values.groups, self.design.targets());
        let (pairs, width) = (self.candidates * targets, self.design.plan.formula.terms.len() + 1);
        let each_row = if self.request.spec.is_least_squares() { width + targets } else { width * width * targets };
        let products = move |group| (groups.rows_of(group).len() + 64).saturating_mul(self.candidates * each_row);
        self.design.progress.begin("scanning", Some(self.pairs()));
        let mut next = 0;
        let runs = std::iter::from_fn(move || {
            let (first, mut total) = (next, 0_usize);
            let is_small = |&group: &usize| {
                total = total.saturating_add(products(group));
                total <= JOB_PRODUCTS && (group + 1 - first) * pairs <= self.max_pairs
            };
            let small = (first..groups.len()).take_while(is_small).count();
            next += small.max(1);
            (first < groups.len()).then_some(first..first + small)
        });
        runs.flat_map(move |small| -> Box<dyn Iterator<Item = Result<Job<'a>>> + Send> {
            let ready = match small.is_empty().then(|| self.ready(small.start)) {
                None => return Box::new(std::iter::once(Ok(Job::Groups(small)))),
                Some(Err(error)) => return Box::new(std::iter::once(Err(error))),
                Some(Ok(ready)) => Arc::new(ready),
            };
            let job_sizes = patterns(&ready)
                .map(|(problem, pattern)| (pattern.targets(), pattern.candidates_per_job(problem, self.request)));
            let (_, candidates_per_job) = job_sizes.max().unwrap_or_default();
            // A screen holds 2 bytes for each of a column's rows, and up to half a byte for each of its pairs.
            let bytes = self.design.candidate_width() * (2 * groups.rows_of(small.start).len() + targets / 2);
            let mut blocks = segments(0..self.candidates, self.limit.in_chunk(candidates_per_job, bytes).max(1));
            let waves = std::iter::from_fn(move || {
                let wave = Vec::from_iter(blocks.by_ref().take(items_held() / 2));
                (!wave.is_empty()).then(|| match spread(wave).singly().try_map(|block| self.cut(&ready, block)) {
                    Ok(jobs) => jobs.into_iter().flatten().map(Ok).collect(),
                    Err(error) => vec![Err(error)],
                })
            });
            Box::new(waves.flatten())
        })
    }

    /// Screens a block of candidates, and cuts it into jobs by the pairs that are left to fit. So a limit on memory
    /// bounds the rows of a job, and does not shorten the screen's blocks.
    fn cut(self, ready: &Arc<PreparedGroup<'a>>, block: Range<usize>) -> Result<Vec<Job<'a>>> {
        let (screened, mut starts) = (Arc::new(self.screen(ready, block.clone())?), vec![block.start]);
        let unscreened = patterns(ready).zip(screened.iter()).filter(|(_, screened)| screened.is_none());
        let (targets, mut passing) = (unscreened.map(|((_, pattern), _)| pattern.targets()).sum::<usize>(), 0);
        for candidate in block.clone() {
            let own: usize = screened.iter().flatten().map(|screened| screened.passing(candidate)).sum();
            let earlier = candidate - starts[starts.len() - 1];
            if earlier > 0
                && (passing + own > self.max_passing || passing + own + (earlier + 1) * targets > self.max_pairs)
            {
                starts.push(candidate);
                passing = 0;
            }
            passing += own;
        }
        starts.push(block.end);
        let job = |ends: &[usize]| Job::Candidates(Arc::clone(ready), Arc::clone(&screened), ends[0]..ends[1]);
        Ok(starts.windows(2).map(job).collect())
    }

    fn screen(self, ready: &PreparedGroup<'_>, block: Range<usize>) -> Result<Screened> {
        patterns(ready).map(|(problem, pattern)| pattern.screen(problem, self.request, block.clone())).collect()
    }

    fn ready(self, group: usize) -> Result<PreparedGroup<'a>> {
        let ready = |(problem, targets): (ScanProblem<'a>, _)| {
            let patterns = missingness_patterns(&problem, self.request, targets)?;
            Ok((problem.with_warm_start(self.request)?, patterns))
        };
        self.design.problems(group, &|name| self.families.number(name)).into_iter().map(ready).collect()
    }

    fn run_job(self, job: Job<'_>) -> Result<ScanResults> {
        let mut results = ScanResults::default();
        match job {
            Job::Candidates(ready, screened, block) => self.scan(&ready, &screened, block, &mut results)?,
            Job::Groups(groups) => {
                for group in groups {
                    let (ready, all) = (self.ready(group)?, 0..self.candidates);
                    self.scan(&ready, &self.screen(&ready, all.clone())?, all, &mut results)?;
                }
            }
        }
        results.finish(self.request.max_p);
        self.design.values.check_matrices().map(|()| results)
    }

    fn scan(
        self,
        ready: &PreparedGroup<'_>,
        screened: &Screened,
        block: Range<usize>,
        results: &mut ScanResults,
    ) -> Result<()> {
        for ((problem, pattern), screened) in patterns(ready).zip(screened) {
            let mut fallback = |candidate, targets: &[usize], results: &mut ScanResults| {
                let number = |name| self.families.number(name);
                self.design.fit_plainly(problem, self.request, candidate, targets, &number, results)
            };
            pattern.scan(problem, self.request, block.clone(), screened.as_ref(), results, &mut fallback)?;
        }
        Ok(())
    }
}
