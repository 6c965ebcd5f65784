//! A scan on a GPU with injected faults.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    Batch, Device, Error, Solver,
    numeric::{
        drivers::{faults::solver, scans::ScanProblem},
        spec::PLAIN,
    },
};

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_screen_is_caught() {
    // Noise, so that each candidate has some pairs just above the threshold.
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let values: Vec<f64> = (0..24_000).map(|_| random.random()).collect();
    let (columns, ones): (Vec<&[f64]>, _) = (values.chunks(80).collect(), [1.0; 80]);
    let problem =
        ScanProblem::of_slices(Batch::new(&ones, columns[..150].to_vec()).unwrap(), columns[150..].to_vec().into());
    let hits = |solver: &Solver| {
        let results = problem.scan(super::ScanRequest { solver, spec: &PLAIN, max_p: Some(0.05), check: false })?;
        Ok((results.tests.iter().map(|test| (test.candidate, test.target)).collect::<Vec<_>>(), results.warning))
    };
    let (wanted, _) = hits(&Solver::new(Device::Reference)).unwrap();
    let (auto, gpu) = solver(Device::Auto, true);
    let (results, warning) = hits(&auto).unwrap();
    assert_eq!((results.len(), warning), (wanted.len(), None));
    assert!(results == wanted && !wanted.is_empty() && gpu.launches() > 1);
    for (original, faulty, cause) in [
        ("staged[y + 16u]", "staged[y + 16u] * 0.99", "checksum"),
        ("passed[at] = vec2(bitcast<u32>(sum), parameters.nonce);", "", "nonce"),
        ("abs(sums)", "abs(sums) * 0.9", "other pairs"),
    ] {
        let [required, auto] = [Device::Gpu, Device::Auto].map(|device| solver(device, true));
        [&required.1, &auto.1].into_iter().for_each(|gpu| gpu.inject_fault(original, faulty));
        let outcome = hits(&required.0).map(|(results, _)| results.len());
        assert!(matches!(&outcome, Err(Error::Gpu(message)) if message.contains(cause)), "{original}: {outcome:?}");
        let (results, warning) = hits(&auto.0).unwrap();
        assert!(results == wanted && warning.is_some_and(|warning| warning.contains(cause)), "{original}");
    }
}
