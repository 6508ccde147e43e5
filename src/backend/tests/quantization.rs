//! The rounding of weights to int8 and int4.

use super::{assert_close, noise};
use crate::backend::quantization::{Bits, GROUP_SIZE, rotate_row};
use crate::backend::{HostMatrix, WeightDtype};

/// Returns the norm of what rounding `values` to `dtype` changes, as a share of their own norm.
fn relative_error(values: &[f32], columns: usize, dtype: WeightDtype) -> f32 {
    let rounded = HostMatrix::from_f32(values.to_vec(), columns).cast(dtype).to_f32();
    let squared_error: f32 = values.iter().zip(rounded).map(|(value, rounded)| (value - rounded).powi(2)).sum();
    (squared_error / values.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn the_rotation_is_the_hadamard_matrix_and_leaves_a_short_group_alone() {
    let values = noise(GROUP_SIZE + 5, "row");
    let mut expected = values.clone();
    for (i, out) in expected[..GROUP_SIZE].iter_mut().enumerate() {
        let term = |j: usize| if (i & j).count_ones() % 2 == 1 { -values[j] } else { values[j] };
        *out = (0..GROUP_SIZE).map(term).sum::<f32>() / (GROUP_SIZE as f32).sqrt();
    }
    let mut rotated = values.clone();
    rotate_row(&mut rotated);
    assert_close(&rotated, &expected, 1e-6, "once");
    rotate_row(&mut rotated);
    assert_close(&rotated, &values, 1e-6, "twice");
}

#[test]
fn int8_rounds_to_the_nearest_and_survives_extremes() {
    let rows = [[254.0, -254.0, 3.1, -2.9], [0.0; 4], [1e-44, 3e38, -1e38, 0.0]];
    let quantized = HostMatrix::from_f32(rows.concat(), 4).quantize(Bits::Eight);
    assert_eq!(quantized.codes, [[255, 1, 130, 127], [128; 4], [128, 255, 86, 128]].concat());
    assert_eq!(quantized.scales[0], 2.0);
    assert!(quantized.scales.iter().all(|scale| scale.is_normal()));
}

#[test]
fn a_row_of_zeros_stays_zeros_and_a_nan_stays_in_its_row() {
    let mut values = [vec![0.0; 70], noise(70, "row")].concat();
    values[100] = f32::NAN;
    for dtype in [WeightDtype::Int8, WeightDtype::Int4] {
        let rounded = HostMatrix::from_f32(values.clone(), 70).cast(dtype).to_f32();
        assert_eq!(rounded[..70], [0.0; 70]);
        assert!(rounded[70..].iter().all(|value| value.is_nan()));
    }
}

/// The rotation makes the values normal, and the best 16 even levels for all normal values leave an error of 10.7%.
/// A grid for each group must do better.
#[test]
fn the_error_is_under_one_percent_in_int8_and_under_eight_in_int4() {
    let values = noise(40 * 300, "weight");
    assert!(relative_error(&values, 300, WeightDtype::Int8) < 0.01);
    assert!((0.05..0.08).contains(&relative_error(&values, 300, WeightDtype::Int4)));
}

/// Without the rotation, a step would be 50 / 127, and the error about 2.5% of the row's norm.
#[test]
fn the_rotation_keeps_an_outlier_from_coarsening_its_row() {
    let mut values = noise(128, "weight");
    values[7] = 50.0;
    assert!(relative_error(&values, 128, WeightDtype::Int8) < 0.007);
}
