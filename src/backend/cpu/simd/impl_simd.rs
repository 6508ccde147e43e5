//! The macros that implement `Simd` and `IntegerSimd` from intrinsics.

/// Defines a token type whose vector is `$count` registers, given what each operation does to one register.
///
/// `Simd` must be in scope where it is used. `transpose_4x4` and `dot_bf16` are optional, since the trait has defaults.
macro_rules! impl_simd {
    (
        $(#[$doc:meta])*
        $name:ident: [$register:ty; $count:literal], detected by $detected:ident($($feature:tt),+);
        $(const $constant:ident: $type:ty = $value:expr;)*
        splat: $splat:expr,
        mul_add: $mul_add:expr,
        low_bf16: $low_bf16:expr,
        high_bf16: $high_bf16:expr,
        i32_to_f32: $i32_to_f32:expr,
        $(transpose_4x4: $transpose_4x4:ident,)?
        $(dot_bf16: $dot_bf16:expr,)?
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub struct $name(());

        impl $name {
            /// Returns the token if this processor has all of the instruction set's features.
            pub fn detect() -> Option<Self> {
                if $(std::arch::$detected!($feature))&&+ { Some(Self(())) } else { None }
            }
        }

        impl Simd for $name {
            type Vector = [$register; $count];
            $(const $constant: $type = $value;)*

            impl_simd!(@enable $($feature),+);

            #[inline(always)]
            fn splat(self, value: f32) -> Self::Vector {
                // SAFETY: `self` proves that the features were detected.
                [unsafe { $splat(value) }; $count]
            }

            impl_simd!(@each_register mul_add(sum; a, b), $count, $mul_add);
            impl_simd!(@each_register low_bf16(pairs;), $count, $low_bf16);
            impl_simd!(@each_register high_bf16(pairs;), $count, $high_bf16);
            impl_simd!(@each_register i32_to_f32(integers;), $count, $i32_to_f32);
            $(
                #[inline(always)]
                fn transpose_4x4<const N: usize>(self, words: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
                    // SAFETY: `self` proves that the features were detected.
                    bytemuck::cast(unsafe { $transpose_4x4::<N>(bytemuck::cast(words)) })
                }
            )?
            $(impl_simd!(@each_register dot_bf16(sum; a, b), $count, $dot_bf16);)?
        }
    };
    (@enable $($feature:tt),+) => {
        #[inline(always)]
        fn enable<T>(self, work: impl FnOnce() -> T) -> T {
            $(#[target_feature(enable = $feature)])+
            fn enabled<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `self` proves that the features were detected.
            unsafe { enabled(work) }
        }
    };
    // Defines `fn $method(self, $other.., $last)`, which applies `$operation` register by register.
    (@each_register $method:ident($last:ident; $($other:ident),*), $count:literal, $operation:expr) => {
        #[inline(always)]
        fn $method(self, $($other: Self::Vector,)* mut $last: Self::Vector) -> Self::Vector {
            for register in 0..$count {
                // SAFETY: `self` proves that the features were detected.
                $last[register] = unsafe { $operation($($other[register],)* $last[register]) };
            }
            $last
        }
    };
}
pub(super) use impl_simd;

/// Defines a token type for an integer dot product, given what it does to one register of `$base`.
///
/// The features must include those of `$base`. `IntegerSimd` and `Vector` must be in scope where it is used.
macro_rules! impl_integer_simd {
    (
        $(#[$doc:meta])*
        $name:ident extends $base:ident, detected by $detected:ident($($feature:tt),+);
        $(const $constant:ident: $type:ty = $value:expr;)*
        dot_bytes: $dot_bytes:expr,
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub struct $name($base);

        impl $name {
            /// Returns the token if this processor has all of the instruction set's features.
            pub fn detect() -> Option<Self> {
                if $(std::arch::$detected!($feature))&&+ { $base::detect().map(Self) } else { None }
            }
        }

        impl IntegerSimd for $name {
            type Base = $base;
            $(const $constant: $type = $value;)*

            impl_simd!(@enable $($feature),+);

            #[inline(always)]
            fn base(self) -> $base {
                self.0
            }

            #[inline(always)]
            fn dot_bytes(self, weights: [Vector<Self>; 2], x: [Vector<Self>; 2], mut sum: Vector<Self>) -> Vector<Self> {
                for register in 0..sum.len() {
                    let weights = [weights[0][register], weights[1][register]];
                    let x = [x[0][register], x[1][register]];
                    // SAFETY: `self` proves that the features were detected.
                    sum[register] = unsafe { $dot_bytes(weights, x, sum[register]) };
                }
                sum
            }
        }
    };
}
pub(super) use impl_integer_simd;
