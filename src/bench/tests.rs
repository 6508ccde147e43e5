//! The plans for large cards, and how well they hold, on a simulated card.

use burn_cuda::CudaDevice;

use super::benchmark::BenchmarkOn;
use super::{BenchOptions, BenchShape, GpuUsage, Workload};
use crate::backend::simulated_card::{CARD_OF_24_GB, CARD_OF_80_GB, MEASURED_CARD, Simulated};
use crate::util::error::Result;

fn benchmark(card: usize, shape: BenchShape, overrides: &[&str]) -> Result<BenchmarkOn<Simulated>> {
    let overrides = overrides.iter().map(|&text| text.to_owned()).collect();
    BenchmarkOn::new(BenchOptions { shape, overrides }, CudaDevice::new(card))
}

#[test]
fn an_8b_model_is_planned_for_the_card() {
    let plan = |card, workload, overrides: &[&str]| {
        let plan = benchmark(card, BenchShape::Llama3_8B, overrides).and_then(|benchmark| benchmark.plan(workload));
        let plan = plan.unwrap_or_else(|error| error.to_string());
        println!("card {card}, {} {overrides:?}: {plan}", workload.name());
        plan
    };
    let lora = |card, overrides: &[&str]| plan(card, Workload::LoraStep, overrides);
    let long_rows = ["train.max_length=8192"];

    assert!(lora(CARD_OF_80_GB, &[]).ends_with("micro-batches of 8192 tokens"));
    assert!(lora(CARD_OF_80_GB, &long_rows).ends_with("micro-batches of 8192 tokens"));
    assert!(lora(CARD_OF_24_GB, &[]).ends_with("micro-batches of 1024 tokens"));
    assert!(lora(CARD_OF_24_GB, &["train.max_length=2048"]).ends_with("recomputing each layer"));
    assert!(lora(CARD_OF_24_GB, &long_rows).contains("train.max_length"));
    assert!(
        lora(CARD_OF_24_GB, &["train.max_length=8192", "model.precision=int8"]).ends_with("recomputing each layer")
    );
    assert!(lora(CARD_OF_24_GB, &["model.precision=f32"]).contains("use precision bf16"));
    for card in [CARD_OF_24_GB, CARD_OF_80_GB] {
        for workload in [Workload::Generate32, Workload::SvfStep, Workload::CemGeneration] {
            assert!(plan(card, workload, &[]).starts_with("about"));
        }
    }
}

#[test]
#[ignore = "draws the weights of a real shape, which takes minutes without optimisation"]
fn the_plan_holds_for_a_real_shape_and_rows_of_any_length() {
    let mut benchmark = benchmark(MEASURED_CARD, BenchShape::SmolLm2_135M, &[]).unwrap();
    let mut measure = |workload: Workload, overrides: &[String]| {
        benchmark.options.overrides = overrides.to_vec();
        let usage = benchmark.run(workload, &()).unwrap().gpu.unwrap();
        println!("{} {overrides:?}: {usage:?}", workload.name());
        usage
    };
    for &workload in Workload::ALL {
        let GpuUsage { peak_device_bytes, planned_device_bytes, .. } = measure(workload, &[]);
        assert!(peak_device_bytes as f64 <= 1.2 * planned_device_bytes as f64);
    }
    for recompute in [false, true] {
        let peaks = [1024, 2048, 4096, 8192].map(|length| {
            let overrides = [
                "train.batch_size=1".to_owned(),
                format!("train.max_length={length}"),
                format!("train.recompute={recompute}"),
            ];
            let usage = measure(Workload::LoraStep, &overrides);
            let peak = usage.peak_device_bytes as f64;
            assert!((usage.planned_device_bytes as f64 / peak - 1.0).abs() <= 0.2, "{overrides:?}: {usage:?}");
            peak
        });
        // Scores that were held would make the second doubling cost four times the first.
        assert!(peaks[3] - peaks[2] <= 2.2 * (peaks[2] - peaks[1]), "{peaks:?}");
    }
}
