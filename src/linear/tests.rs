use rand::RngExt;

use super::model::dot;
use super::*;
use crate::util::random::stream;

const SHAPE: ModelShape = ModelShape { num_labels: 3, num_dense: 5, num_sparse: 0 };

/// Returns rows of three overlapping clusters, the same number of each.
fn clusters(num_rows: usize) -> Vec<LabelledFeatures> {
    let mut rng = stream(1, "clusters", &[]);
    let mut rows = Vec::new();
    for index in 0..num_rows {
        let label = index % SHAPE.num_labels;
        let mut dense: Vec<f32> = (0..SHAPE.num_dense).map(|_| rng.random_range(-0.5..0.5)).collect();
        dense[label] += 0.6;
        rows.push(LabelledFeatures { features: Features { dense, sparse: Vec::new() }, labels: vec![label] });
    }
    rows
}

#[test]
fn the_svm_reaches_the_minimum_of_its_primal_objective() {
    let rows = clusters(300);
    let model = svm::fit(&rows.iter().collect::<Vec<_>>(), SHAPE, &()).unwrap();
    let objective = |weight: &[f32], bias: f32| {
        let mut sum = 0.5 * (dot(weight, weight) + bias * bias);
        for row in &rows {
            let sign = if row.labels == [0] { 1.0 } else { -1.0 };
            sum += 2.0 * (1.0 - sign * (dot(weight, &row.features.dense) + bias)).max(0.0).powi(2);
        }
        sum
    };
    let weight = &model.dense_weight[..SHAPE.num_dense];
    let at_solution = objective(weight, model.bias[0]);
    for step in [-0.05, 0.05] {
        assert!(objective(weight, model.bias[0] + step) > at_solution);
        for index in 0..SHAPE.num_dense {
            let mut moved = weight.to_vec();
            moved[index] += step;
            assert!(objective(&moved, model.bias[0]) > at_solution, "weight {index}");
        }
    }
}

#[test]
fn the_weights_do_not_depend_on_the_number_of_threads() {
    let rows = clusters(90);
    let fit_with = |num_threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(num_threads).build().unwrap();
        pool.install(|| fit_cross_validated(&rows, &[], SHAPE, LabelMode::Single, &()).unwrap())
    };
    assert_eq!(fit_with(1).model.dense_weight, fit_with(3).model.dense_weight);
}

#[test]
fn an_out_of_fold_logit_has_not_seen_its_row() {
    // Each row has a feature of its own and nothing else, so only a model that has seen the row can know its label.
    let mut rows = Vec::new();
    for index in 0..60 {
        let mut dense = vec![0.0; 60];
        dense[index] = 1.0;
        rows.push(LabelledFeatures { features: Features { dense, sparse: Vec::new() }, labels: vec![index % 2] });
    }
    let shape = ModelShape { num_labels: 2, num_dense: 60, num_sparse: 0 };
    let fitted = fit_cross_validated(&rows, &[], shape, LabelMode::Single, &()).unwrap();
    for (row, logits) in rows.iter().zip(&fitted.out_of_fold_logits) {
        assert_eq!(LabelMode::Single.decide(&fitted.model.logits(&row.features)), row.labels);
        assert!((LabelMode::Single.probability_of(&row.labels, logits) - 0.5).abs() < 0.05);
    }
}

#[test]
fn calibration_finds_the_map_that_drew_the_labels() {
    let mut rng = stream(2, "labels", &[]);
    let logits: Vec<Vec<f32>> = (0..4000).map(|_| vec![rng.random_range(-8.0..8.0), 0.0]).collect();
    let mut single = Vec::new();
    let mut multi = Vec::new();
    for row in &logits {
        single.push(vec![usize::from(!rng.random_bool(sigmoid(0.4 * f64::from(row[0]))))]);
        multi.push((0..2).filter(|&label| rng.random_bool(sigmoid(0.4 * f64::from(row[label]) - 1.0))).collect());
    }
    let of_single = Calibration::fit(&logits, &single, LabelMode::Single);
    assert!((of_single.scale - 0.4).abs() < 0.04 && of_single.bias == 0.0, "{of_single:?}");
    let of_multi = Calibration::fit(&logits, &multi, LabelMode::Multi);
    assert!((of_multi.scale - 0.4).abs() < 0.04 && (of_multi.bias + 1.0).abs() < 0.1, "{of_multi:?}");
}

#[test]
fn rows_that_are_all_right_give_a_finite_scale() {
    let calibration = Calibration::fit(&vec![vec![1.0, -1.0]; 20], &vec![vec![0]; 20], LabelMode::Single);
    assert!(calibration.scale > 1.0 && calibration.scale < 3.0, "{calibration:?}");
}

#[test]
fn the_calibration_error_weighs_each_bin_by_its_answers() {
    // Three answers at 0.95 of which two are right, and one right answer at 0.55.
    let answers = [(0.95, true), (0.95, true), (0.95, false), (0.55, true)];
    let expected = 0.75 * (0.95 - 2.0 / 3.0) + 0.25 * 0.45;
    assert!((expected_calibration_error(answers.into_iter()) - expected).abs() < 1e-12);
}

#[test]
fn ngram_features_ignore_case_and_have_the_norm_that_is_asked_for() {
    let vocabulary = NgramVocabulary::fit(&["Größe ändern", "change the size"], 2);
    let features = vocabulary.features("GRÖßE Ändern", 0.6);
    assert_eq!(features, vocabulary.features("größe ändern", 0.6));
    let squared_norm: f32 = features.iter().map(|feature| feature.value * feature.value).sum();
    assert!((squared_norm - 0.6).abs() < 1e-5);
    assert_eq!(vocabulary.features("", 0.6), []);
    // The CRC-32 of "size" is 0xF7C0246A. Stored heads depend on this hash.
    assert!(vocabulary.hashes.contains(&(0xF7C0_246A % (1 << 23))));
}
