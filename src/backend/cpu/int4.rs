//! The layout of a 32 by 32 tile in int4, and its unpacking to the bytes of int8.
//!
//! The first cache line has the grids of the 32 outputs. Lane `i` holds the step and the lowest byte of output `i`, and
//! then those of output `16 + i`. Eight lines of indices follow, as `[word][output][byte]`. A word has eight
//! inputs: the first four in the low halves of its bytes, and the last four in the high halves.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::simd::{CacheLine, LANES};
use crate::backend::quantization::{GROUP_SIZE, Int4Grid};

/// The number of 32-bit words of indices that one output has in a tile.
const WORDS: usize = GROUP_SIZE / 8;
pub const LINES_PER_TILE: usize = 1 + 2 * WORDS;

/// Writes one `output` of a tile that was zero: its grid, and the indices of up to 32 inputs.
pub fn pack_group(tile: &mut [CacheLine], output: usize, indices: &[u8], grid: Int4Grid) {
    let (grids, words) = tile.split_at_mut(1);
    cast_slice_mut::<_, [[u8; 2]; 2]>(grids)[output % LANES][output / LANES] = [grid.step, grid.lowest];
    let mut padded = [0; GROUP_SIZE];
    padded[..indices.len()].copy_from_slice(indices);
    let inputs: [[u32; 2]; WORDS] = cast(padded);
    for (outputs, [first_four, last_four]) in cast_slice_mut::<_, [u32; 2 * LANES]>(words).iter_mut().zip(inputs) {
        outputs[output] = first_four | (last_four << 4);
    }
}

/// A packed tile. Its outputs come in two *halves* of 16, each of which fills the lanes of a vector.
#[derive(Clone, Copy)]
pub struct Int4Tile<'a> {
    lines: &'a [CacheLine],
}

/// The grids of one half of a tile, spread over the lanes so that two bytes are unpacked in each 16 bits.
#[derive(Clone, Copy)]
pub struct HalfGrids {
    steps: [u16; 2 * LANES],
    /// The lowest byte of the grid, in both bytes.
    lowest: [u16; 2 * LANES],
}

impl<'a> Int4Tile<'a> {
    /// Takes the tile with which `lines` begins.
    #[inline(always)]
    pub fn new(lines: &'a [CacheLine]) -> Self {
        Self { lines: &lines[..LINES_PER_TILE] }
    }

    /// Returns the int8 byte of one weight.
    pub fn byte(self, output: usize, input: usize) -> u8 {
        let [step, lowest] = cast_slice::<_, [[u8; 2]; 2]>(self.lines)[output % LANES][output / LANES];
        let two_indices = cast_slice::<_, [[u8; 4]; 2 * LANES]>(&self.lines[1..])[input / 8][output][input % 4];
        lowest + step * if input % 8 < 4 { two_indices & 0xf } else { two_indices >> 4 }
    }

    #[inline(always)]
    pub fn grids(self, half: usize) -> HalfGrids {
        let words: [u32; LANES] = cast(self.lines[0]);
        let mut steps = [0u32; LANES];
        let mut lowest = [0u32; LANES];
        for lane in 0..LANES {
            let grid = words[lane] >> (16 * half);
            steps[lane] = (grid & 0xff).wrapping_mul(0x0001_0001);
            lowest[lane] = ((grid >> 8) & 0xff).wrapping_mul(0x0101_0101);
        }
        HalfGrids { steps: cast(steps), lowest: cast(lowest) }
    }

    /// Returns the two lines of a tile of int8 that one `word` of indices stands for, for one `half` of the outputs.
    #[inline(always)]
    pub fn unpack_word(self, word: usize, half: usize, grids: &HalfGrids) -> [CacheLine; 2] {
        let packed: [u16; 2 * LANES] = cast(self.lines[1 + 2 * word + half]);
        let mut first = packed;
        let mut second = packed;
        // No byte exceeds 255, so none carries into its neighbour.
        for i in 0..2 * LANES {
            first[i] = (packed[i] & 0x0f0f).wrapping_mul(grids.steps[i]).wrapping_add(grids.lowest[i]);
            second[i] = ((packed[i] >> 4) & 0x0f0f).wrapping_mul(grids.steps[i]).wrapping_add(grids.lowest[i]);
        }
        [cast(first), cast(second)]
    }

    /// Writes the tile of int8 that this one stands for.
    #[inline(always)]
    pub fn unpack(self, out: &mut [CacheLine]) {
        let out = &mut out[..4 * WORDS];
        for half in 0..2 {
            let grids = self.grids(half);
            for word in 0..WORDS {
                [out[4 * word + half], out[4 * word + 2 + half]] = self.unpack_word(word, half, &grids);
            }
        }
    }
}
