//! Means, variances and correlations, accumulated in f64.

/// Iterates over `values` as f64.
pub fn to_f64(values: &[f32]) -> impl Iterator<Item = f64> + Clone {
    values.iter().copied().map(f64::from)
}

pub fn to_f32(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Returns the mean over the rows of a row-major `[rows, width]` matrix.
pub fn mean_row(values: &[f64], width: usize) -> Vec<f64> {
    let num_rows = (values.len() / width) as f64;
    (0..width).map(|index| values[index..].iter().step_by(width).sum::<f64>() / num_rows).collect()
}

/// The mean and the population variance of each entry of some rows.
pub struct Moments {
    pub mean: Vec<f64>,
    pub variance: Vec<f64>,
}

impl Moments {
    pub fn from_rows<'a>(rows: impl Iterator<Item = &'a [f32]> + Clone) -> Self {
        let mean = average_over_rows(rows.clone(), |_, value| value);
        let variance = average_over_rows(rows, |index, value| (value - mean[index]).powi(2));
        Self { mean, variance }
    }
}

/// Returns, for each entry of a row, the mean over all rows of `term(index of the entry, value)`.
fn average_over_rows<'a>(rows: impl Iterator<Item = &'a [f32]> + Clone, term: impl Fn(usize, f64) -> f64) -> Vec<f64> {
    let num_rows = rows.clone().count() as f64;
    let width = rows.clone().next().map_or(0, <[f32]>::len);
    let mut sums = vec![0.0; width];
    for row in rows {
        for (index, (sum, value)) in sums.iter_mut().zip(to_f64(row)).enumerate() {
            *sum += term(index, value);
        }
    }
    sums.into_iter().map(|sum| sum / num_rows).collect()
}

/// The sums of squares and of products of paired samples `x` and `y`, about their means.
pub struct Covariance {
    sum_xx: f64,
    sum_yy: f64,
    sum_xy: f64,
}

impl Covariance {
    pub fn new(x: &[f64], y: &[f64]) -> Self {
        Self { sum_xx: centred_dot(x, x), sum_yy: centred_dot(y, y), sum_xy: centred_dot(x, y) }
    }

    /// Returns the slope of the least-squares line of `y` against `x`.
    pub fn regression_slope(&self) -> f64 {
        self.sum_xy / self.sum_xx.max(f64::MIN_POSITIVE)
    }

    /// Returns Pearson's correlation, or 0 if either sample is constant.
    pub fn correlation(&self) -> f64 {
        self.sum_xy / (self.sum_xx * self.sum_yy).sqrt().max(f64::MIN_POSITIVE)
    }
}

fn centred_dot(a: &[f64], b: &[f64]) -> f64 {
    let mean_a = mean(a);
    let mean_b = mean(b);
    a.iter().zip(b).map(|(a, b)| (a - mean_a) * (b - mean_b)).sum()
}
