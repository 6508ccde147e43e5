//! Figures as SVG, drawn with `plotters`: grids of line plots, scatter plots and heat maps.

mod axis;
mod figure;
mod heatmap;
mod series;
mod style;

pub use axis::Axis;
pub use figure::{Content, Figure, Panel};
pub use heatmap::Heatmap;
pub use series::Series;
