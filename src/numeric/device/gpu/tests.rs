//! Tests of the shaders. Those that need a GPU are ignored unless asked for, and then fail without one.

use naga::{
    back::{hlsl, msl, spv},
    valid::{Capabilities, ValidationFlags, Validator},
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    AdapterChoice, Gpu, Kernel, ScreenForm, Upload,
    adapter::first_success,
    job::{Load, segment_rows, stride},
    kernel::{FULL_SCALE, Shader},
    pack::{Packer, PacketChecksums},
    permute,
    send::GramRun,
};
use crate::numeric::{
    batch::{Batch, MAX_TERMS, Part, Reader},
    device::permute::MAX_COLUMNS,
};

pub(crate) fn open() -> Gpu {
    AdapterChoice::default().open(true).unwrap().expect("this test needs a GPU")
}

fn permuter_sources() -> impl Iterator<Item = String> {
    (1..=MAX_COLUMNS).flat_map(|columns| [false, true].map(|shared| permute::source(columns, shared)))
}

#[test]
fn every_shader_translates_for_its_backends() {
    let both = |kernel: Kernel| {
        [Shader::Gram, Shader::Weigh, Shader::Widen].map(|shader| (kernel.source(shader), kernel == Kernel::Integer))
    };
    let kernels = permuter_sources().chain([ScreenForm::Plain.source()]).map(|source| (source, true));
    for (source, portable) in both(Kernel::Integer).into_iter().chain(both(Kernel::Float64)).chain(kernels) {
        assert_translates(&source, portable);
    }
}

pub(crate) fn assert_translates(source: &str, portable: bool) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    // A portable shader may use no optional capability at all.
    let capabilities = if portable { Capabilities::empty() } else { Capabilities::FLOAT64 };
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module).unwrap();
    assert!(!spv::write_vec(&module, &info, &Default::default(), None).unwrap().is_empty());
    let mut text = String::new();
    hlsl::Writer::new(&mut text, &Default::default(), &Default::default()).write(&module, &info, None).unwrap();
    assert!(text.contains("numthreads"));
    let mut types = std::collections::HashSet::new();
    assert!(
        text.lines().filter(|line| line.starts_with("typedef")).all(|line| types.insert(line)),
        "a type comes twice"
    );
    // Metal has no f64, and never gets that kernel.
    if portable {
        let (text, _) = msl::write_string(&module, &info, &Default::default(), &Default::default()).unwrap();
        assert!(text.contains("kernel void"));
    }
}

#[test]
fn the_matrix_screens_translate_for_vulkan_and_metal_and_fit_their_workgroup_memory() {
    for side in [8, 16] {
        let source = ScreenForm::Matrix { side, threads: 128 }.source();
        let module =
            naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let capabilities = Capabilities::COOPERATIVE_MATRIX | Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP;
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
            .validate(&module)
            .unwrap();
        let shared = module.global_variables.iter().filter(|(_, own)| own.space == naga::AddressSpace::WorkGroup);
        let bytes: u32 = shared.map(|(_, own)| module.types[own.ty].inner.size(module.to_ctx())).sum();
        assert!((1..=ScreenForm::WORKGROUP_BYTES).contains(&bytes), "{bytes}");
        let options = spv::Options { lang_version: (1, 3), ..Default::default() };
        assert!(!spv::write_vec(&module, &info, &options, None).unwrap().is_empty());
        // Metal has only the smaller matrices.
        if side == 8 {
            let options = msl::Options { lang_version: (2, 3), ..Default::default() };
            let (text, _) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
            assert!(text.contains("simdgroup_multiply_accumulate"));
        }
    }
}

#[test]
fn an_adapter_that_does_not_open_gives_way_to_the_next() {
    let open = |names: &[&str]| {
        let attempt = |&name: &&str| match name {
            "good" => Ok(name.len()),
            "spare" => panic!("it must not be opened"),
            _ => Err(crate::Error::Gpu(name.into())),
        };
        first_success(names.iter().map(attempt)).map_err(|error| error.to_string())
    };
    assert_eq!(open(&["bad", "good", "spare"]), Ok(Some(4)));
    assert_eq!(open(&["bad", "worse"]), Err("bad".into()));
    assert_eq!(open(&[]), Ok(None));
}

#[test]
fn no_segment_passes_the_limits_of_a_submission() {
    for terms in 1..=MAX_TERMS {
        // A block has up to 256 targets, and a reweighted one also its roots.
        let load = Upload::Everything(Kernel::Integer).load(terms, (2 * terms).clamp(64, 256) + 1, segment_rows(terms));
        assert!(load.fits(1, Load::LIMIT), "{terms} terms take {load:?}");
    }
}

#[test]
fn f32_and_small_integers_are_sent_as_they_are() {
    let bytes = |value: fn(f64) -> f64| {
        let column: Vec<f64> = (0..256).map(|row| value(f64::from(row * row).sin())).collect();
        let batch = Batch::new([&column; 3], &column).unwrap();
        let (part, upload) = (Part::ONLY, Upload::Everything(Kernel::Integer));
        let (mut reader, mut packer) = (Reader::new(&batch, 0..1), Packer::default());
        let (mut checksums, mut out) = (PacketChecksums::default(), vec![0; 8 * 4 * stride(256)]);
        packer.pack(&mut reader, (part, 0..256), upload, &mut checksums, wgpu::WriteOnly::from_mut(&mut out[..]))
            / (4 * 256)
    };
    assert_eq!(bytes(|value| f64::from(value > 0.0)), 1);
    assert_eq!(bytes(|value| 1e12 + (value * 1e4).round()), 2);
    assert_eq!(bytes(|value| f64::from((value.powi(9) * 1e-30) as f32)), 4);
    assert_eq!(bytes(|value| value), 8);
    // The first values are all zero, and so promise more than the rest keep.
    assert_eq!(bytes(|value| value.min(-0.9) + 0.9), 8);
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_that_has_timed_out_is_never_dropped() {
    // wgpu's callbacks hold shares of the fault for as long as the device lives.
    let outlives_its_drop = |timed_out: bool| {
        let gpu = Gpu { timeout: std::time::Duration::ZERO, ..open() };
        assert_eq!(
            gpu.wait_until(0, || Ok(!timed_out)).is_err_and(|error| error.to_string().contains("stopped")),
            timed_out
        );
        let fault = std::sync::Arc::downgrade(&gpu.fault);
        drop(gpu);
        fault.strong_count() > 0
    };
    assert_eq!([false, true].map(outlives_its_drop), [false, true]);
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
    let (terms, rows, upload) = (columns.len() - 1, columns[0].len(), Upload::Everything(Kernel::Integer));
    let word =
        |value: i64| digits(value).into_iter().fold(0_u64, |word, digit| word << 15 | (digit + (1 << 14)) as u64);
    let padded = |column: &Vec<i64>| {
        (0..stride(rows)).map(|row| word(column.get(row).copied().unwrap_or(0))).collect::<Vec<_>>()
    };
    let words: Vec<u64> = columns.iter().flat_map(padded).collect();
    let readback = GramRun { gpu, upload, terms, timed: false }.submit_copies(&words, rows, 1).unwrap();
    let compare = |entries: &[u8]| {
        for (i, j) in (0..=terms).flat_map(|j| (0..terms.min(j + 1)).map(move |i| (i, j))) {
            let entry: [i32; 3] = bytemuck::pod_read_unaligned(&entries[12 * upload.tiling(terms).entry(i, j)..][..12]);
            assert_eq!(
                entry,
                exact_entry(&columns[i], &columns[j]),
                "entry ({i}, {j}) of {terms} terms and {rows} rows"
            );
        }
    };
    readback.read(|| Ok(()), compare).unwrap();
}

const LARGEST: i64 = (FULL_SCALE / 1.001) as i64;

#[test]
#[ignore = "needs a GPU"]
fn the_integer_kernel_gives_the_same_bits_on_every_gpu() {
    let (gpu, mut random) = (open(), Xoshiro256PlusPlus::seed_from_u64(1));
    for (terms, rows) in (1..=70)
        .map(|terms| (terms, 1 + terms % 5))
        .chain([63, 64, 65, 127, 1023, 1024].map(|rows| (3, rows)))
        .chain([(MAX_TERMS, 1)])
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
        let fields = [45, 30, 15, 0].map(|shift| i128::from(word >> shift & 0x7fff) - (1 << 14));
        assert_eq!(fields, digits(value.round_ties_even() as i64), "{value}");
    }
}
