//! Tests of the shaders. Those that need a GPU are ignored unless asked for, and then fail without one.

use naga::{
    back::{hlsl, msl, spv},
    valid::{Capabilities, ValidationFlags, Validator},
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    AdapterChoice, Feed, Gpu, Kernel,
    job::{Load, Segment, segment_rows},
    kernel::{FULL_SCALE, Shader},
    permute,
    ring::Work,
};
use crate::numeric::{batch::MAX_TERMS, inference::permutation::MOST_COLUMNS};

pub(crate) fn open() -> Gpu {
    AdapterChoice::default().best().and_then(super::Found::open).expect("this test needs a GPU")
}

impl Gpu {
    /// Makes the integer Gram kernel and the permutation kernel run with one piece of their source replaced.
    pub(crate) fn sabotage(&self, original: &str, faulty: &str) {
        let gram =
            (&self.pipelines[Kernel::Integer as usize][Shader::Gram as usize], Kernel::Integer.source(Shader::Gram));
        let permuters = self.permuters.iter().zip((1..).map(permute::source));
        let targets: Vec<_> = permuters.chain([gram]).filter(|(_, source)| source.contains(original)).collect();
        assert!(!targets.is_empty(), "no shader holds {original}");
        for (pipeline, source) in targets {
            pipeline.set(self.compile(&source.replace(original, faulty))).expect("it has not run yet");
        }
    }

    pub(crate) fn lose(&self) {
        // Like a real loss, this goes behind the back of wgpu's own bookkeeping.
        self.device.as_core().unwrap().destroy();
    }

    pub(crate) fn allocate_too_much(&self) -> crate::base::error::Result<()> {
        self.buffer(1 << 40, wgpu::BufferUsages::STORAGE, false).map(drop)
    }
}

#[test]
fn every_shader_translates_for_its_backends() {
    let both =
        |kernel: Kernel| [Shader::Gram, Shader::Weigh].map(|shader| (kernel.source(shader), kernel == Kernel::Integer));
    let permuters = (1..=MOST_COLUMNS).map(|columns| (permute::source(columns), true));
    for (source, portable) in both(Kernel::Integer).into_iter().chain(both(Kernel::Float64)).chain(permuters) {
        let module =
            naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        // A portable shader may use no optional capability at all.
        let capabilities = if portable { Capabilities::empty() } else { Capabilities::FLOAT64 };
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module).unwrap();
        assert!(!spv::write_vec(&module, &info, &Default::default(), None).unwrap().is_empty());
        let mut text = String::new();
        hlsl::Writer::new(&mut text, &Default::default(), &Default::default()).write(&module, &info, None).unwrap();
        assert!(text.contains("numthreads"));
        // Metal has no f64, and never gets that kernel.
        if portable {
            let (text, _) = msl::write_string(&module, &info, &Default::default(), &Default::default()).unwrap();
            assert!(text.contains("kernel void"));
        }
    }
}

#[test]
fn no_segment_passes_the_limits_of_a_submission() {
    for terms in 1..=MAX_TERMS {
        // A block has up to 256 targets, and a reweighted one also its roots.
        let load = Feed::Everything(Kernel::Integer).load(terms, (2 * terms).clamp(64, 256) + 1, segment_rows(terms));
        assert!(load.fits(1, Load::LIMIT), "{terms} terms take {load:?}");
    }
}

fn digits(mut value: i64) -> [i128; 4] {
    let mut digits = [0; 4];
    for digit in digits.iter_mut().rev() {
        let low = (value + (1 << 14)).rem_euclid(1 << 15) - (1 << 14);
        (*digit, value) = (low.into(), (value - low) >> 15);
    }
    digits
}

/// What the integer kernel must return, bit for bit: the digit products of order 0 to 4, over 2^45.
fn exact_entry(left: &[i64], right: &[i64]) -> [i32; 3] {
    let orders = |(&left, &right): (&i64, &i64)| {
        let pairs = (0..4).flat_map(|i| (0..4).map(move |j| (i, j))).filter(|(i, j)| i + j <= 4);
        pairs.map(|(i, j)| (digits(left)[i] * digits(right)[j]) << (15 * (4 - i - j))).sum::<i128>()
    };
    let sum = left.iter().zip(right).map(orders).sum::<i128>() >> 15;
    [sum >> 60, (sum >> 30) & ((1 << 30) - 1), sum & ((1 << 30) - 1)].map(|part| part as i32)
}

/// Runs one segment whose last column is its target, and compares every product's bits.
fn assert_exact(gpu: &Gpu, columns: &[Vec<i64>]) {
    let (terms, rows, feed) = (columns.len() - 1, columns[0].len(), Feed::Everything(Kernel::Integer));
    let work = Work {
        kernel: Kernel::Integer,
        tiling: feed.tiling(terms),
        load: feed.load(terms, 1, rows),
        design: None,
        timed: false,
    };
    let segment = Segment {
        first_tile: 0,
        rows: rows as u32,
        targets: 1,
        term_start: 0,
        target_start: (terms * rows) as u32,
        design_start: 0,
    };
    let word = |&value: &i64| digits(value).into_iter().fold(0_u64, |word, digit| word << 15 | (digit & 0x7fff) as u64);
    let words: Vec<u64> = columns.iter().flatten().map(word).collect();
    let mut slot = gpu.take_slot(work.load).unwrap();
    let fill = slot.fill(gpu, work, |mut values, mut table| {
        values.copy_from_slice(bytemuck::cast_slice(&words));
        table.copy_from_slice(bytemuck::bytes_of(&segment));
    });
    fill.and_then(|()| slot.submit(gpu, work)).and_then(|()| slot.wait(gpu)).unwrap();
    let compare = |entries: &[u8]| {
        for (i, j) in (0..=terms).flat_map(|j| (0..terms.min(j + 1)).map(move |i| (i, j))) {
            let entry: [i32; 3] = bytemuck::pod_read_unaligned(&entries[12 * work.tiling.entry(i, j)..][..12]);
            assert_eq!(
                entry,
                exact_entry(&columns[i], &columns[j]),
                "entry ({i}, {j}) of {terms} terms and {rows} rows"
            );
        }
        Ok(())
    };
    slot.read(gpu, work, compare).unwrap();
    gpu.return_slot(slot);
}

const LARGEST: i64 = (FULL_SCALE / 1.001) as i64;

#[test]
#[ignore = "needs a GPU"]
fn the_integer_kernel_gives_the_same_bits_on_every_gpu() {
    let (gpu, mut random) = (open(), Xoshiro256PlusPlus::seed_from_u64(1));
    for (terms, rows) in
        (1..=70).map(|terms| (terms, 1 + terms % 5)).chain([63, 64, 65, 127, 1023, 1024].map(|rows| (3, rows)))
    {
        let column = |_| (0..rows).map(|_| random.random_range(-LARGEST..=LARGEST)).collect();
        assert_exact(&gpu, &(0..=terms).map(column).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_digits_nearest_to_overflow_do_not_overflow() {
    // Every combination of extreme digits, held for the longest segment.
    let (top, mut columns) = (LARGEST >> 45, Vec::new());
    for pattern in 0..16 {
        let digit = |place: i64| if pattern >> place & 1 == 0 { -(1 << 14) } else { (1 << 14) - 1 };
        let value = (if pattern < 8 { -top } else { top } << 45) + (digit(2) << 30) + (digit(1) << 15) + digit(0);
        columns.push(vec![value; 1024]);
    }
    columns.push(columns[0].clone());
    assert_exact(&open(), &columns);
}

#[test]
fn encoding_rounds_to_the_nearest_integer_and_splits_it_into_digits() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(2);
    let values = (0..10_000).map(|at| random.random_range(-1.0..1.0) * LARGEST as f64 / (1_u64 << (at % 62)) as f64);
    for value in values.chain([0.0, LARGEST as f64, -LARGEST as f64]) {
        let word = Kernel::Integer.encode::<pulp::Scalar>(value).to_bits();
        let fields = [45, 30, 15, 0].map(|shift| i128::from(((word >> shift) as i64) << 49 >> 49));
        assert_eq!(fields, digits(value.round_ties_even() as i64), "{value}");
    }
}
