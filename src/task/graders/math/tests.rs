//! Tests of how answers to `math` tasks are extracted and compared.

use super::{extract_answer, is_equivalent};

#[test]
fn the_answer_is_found_where_people_put_it() {
    for (text, answer) in [
        (r"First \boxed{1}, but then $\boxed{\frac{1}{2}}$.", Some(r"\frac{1}{2}")),
        (r"So $\boxed 7$.", Some("7")),
        ("The answer is: 2.5. I hope so.", Some("2.5")),
        (r"The answer is $\sqrt{2}$ and no more", Some(r"$\sqrt{2}$")),
        ("The answer is:\n\\[\n3.5\n\\]\nDone 2", Some("\\[\n3.5\n\\]")),
        (r"So we get \(2\sqrt{3}\).", Some(r"\(2\sqrt{3}\)")),
        ("Let $x$ be the number. Solving gives 12.", Some("12")),
        ("The answer is 90 degrees.", Some("90")),
        ("The answer is 5 million.", Some("5 million")),
        (r"\boxed{7", Some("7")),
        (r"x^2 + 1", Some("x^2 + 1")),
        ("There are 3 ways, so we get 12 in all", Some("12")),
        ("I do not know", None),
        (r"\boxed{}", None),
    ] {
        assert_eq!(extract_answer(text).as_deref(), answer, "{text}");
    }
}

#[test]
fn spellings_of_one_answer_are_equivalent() {
    for (a, b) in [
        ("0.5", r"\dfrac12"),
        ("3/4", r"\frac 34"),
        ("1,234,567", r"1,\! 234,\! 567"),
        (r"\$18.90", "18.9"),
        ("45", r"45^{\circ}"),
        ("12", r"12\mbox{ cm}^2"),
        ("2 1/4", r"2\frac{1}{4}"),
        ("2.25", r"2\frac14"),
        (r"\frac{1}{\sqrt2}", r"\frac{\sqrt{2}}{2}"),
        (r"\sqrt[3]{8}\cdot\pi", "2π"),
        ("x = 4", "4"),
        ("y=1+2x", "y = 2x + 1"),
        ("(x+1)(x-1)", "x^2 - 1"),
        ("3i+2", "2 + 3i"),
        ("4, -1", r"\{-1,4\}"),
        (r"2-\sqrt3 \text{ or } 2+\sqrt3", r"2 \pm \sqrt{3}"),
        ("(0.5,-1)", r"\left( \frac{1}{2}, -1 \right)"),
        (r"[4,\infty)\cup(-\infty,0.5)", r"(-\infty, \frac12) \cup [4, \infty)"),
        ("[1,2]", r"x \in [1,2]"),
        (r"\begin{bmatrix}0.5\\2\end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        ("D", r"\text{(D)}"),
        ("West", r"\text{west}"),
        ("101_{2}", "101_2"),
        ("12**", r"\(12\)"),
        (r"5\text{ km/h}", r"5\text{ m}"),
        (r"\theta = 30", "30"),
        ("f(x) = x+1", "1+x"),
        ("x_1 = 3+4 = 7", "7"),
        (r"(2,+\infty)", r"(2,\infty)"),
        (r"\text{No}", "no"),
        (r"\sqrt[3]{-8}", "-2"),
        ("√12", r"2\sqrt3"),
    ] {
        assert!(is_equivalent(a, b) && is_equivalent(b, a), "{a} and {b}");
    }
}

#[test]
fn rational_values_are_exact_and_irrational_ones_are_compared_with_a_relative_tolerance() {
    let long = format!("1{}", "0".repeat(1000));
    for (value, same, other) in [
        ("2^{53}+1", "9007199254740993", "2^{53}"),
        ("10^{30}+1", "1,000,000,000,000,000,000,000,000,000,001", "10^{30}"),
        ("10^{1000}", &long, "10^{1000}-1"),
        ("1e-20", "10^{-20}", "2e-20"),
        (r"1\times10^{-400}", "0.1^{400}", "0"),
        (r"\frac{1}{3^{40}}", "3^{-40}", r"\frac{1}{3^{40}+1}"),
        (r"\frac13", "2/6", "0.3333333333333333"),
        ("25!", "15511210043330985984000000", "15511210043330985984000001"),
        (r"\frac{100!}{98!}", "9900", "9901"),
        ("2^{2^{10}}", "4^{512}", "2^{1024}+1"),
        ("(-1)^{10^{30}+1}", "-1", "1"),
        (r"\sqrt{10^{200}}+1", "10^{100}+1", "10^{100}"),
        (r"(8/27)^{-2/3}", "2.25", "2.2500000000000000000001"),
        ("x+10^{30}", "10^{30}+x", "x+10^{30}+1"),
        ("2e-1", "-1+2e", "2e+1"),
        (r"\sqrt2", r"2^{0.5}", "1.4142135623730951"),
        (r"(2^{64}+1)\pi", r"2^{64}\pi+\pi", r"2^{64}\pi"),
        (r"10^{-400}\sqrt8", r"2\sqrt2/10^{400}", r"10^{-400}\sqrt7"),
        (r"(1+\sqrt2)^2", r"3+2\sqrt2", "0"),
        (r"2^x\cdot2^x", "4^x", "2^x"),
    ] {
        assert!(is_equivalent(value, same) && is_equivalent(same, value), "{value} and {same}");
        assert!(!is_equivalent(value, other) && !is_equivalent(other, value), "{value} and {other}");
    }
    assert!(is_equivalent(&extract_answer("So we get 1/3 of it").unwrap(), r"\frac13"));
    for intractable in
        ["99999999!", "2^{10^{30}}", r"\pi^{10^{30}}", "2^{-10^{18}}", r"\sqrt[10^{9}]{-2}", "0^{-1}", "0.5!"]
    {
        assert!(!is_equivalent(intractable, "1") && !is_equivalent(intractable, "0"), "{intractable}");
    }
}

#[test]
fn near_misses_are_not_equivalent() {
    for (a, b) in [
        ("5", "500"),
        ("0.05", "5"),
        ("-3", "3"),
        ("0.333", r"\frac13"),
        ("123456789012345678", "123456789012345679"),
        ("0.0000001", "0.0000002"),
        ("(1,2)", "(2,1)"),
        ("(1,2]", "(1,2)"),
        ("1,2", "1,2,2"),
        ("12", "1,2"),
        ("2", r"\pm 2"),
        ("x=5", "y=5"),
        ("2x=5", "5"),
        (r"5\text{ million}", "5"),
        (r"5\text{ a.m.}", r"5\text{ p.m.}"),
        ("2x", "2y"),
        ("3r", "3R"),
        ("ω", "Ω"),
        (r"\text{east}", r"\text{seat}"),
        ("1/0", "2/0"),
        ("9^{9^{9^9}}", "8^{9^{9^9}}"),
        ("", ""),
    ] {
        assert!(!is_equivalent(a, b) && !is_equivalent(b, a), "{a} and {b}");
    }
    for repeated in ["(", "{", "-", "2^", r"\sqrt", "(1,", "é="] {
        assert!(!is_equivalent(&repeated.repeat(100_000), "1") && !is_equivalent(&repeated.repeat(70), "1"));
    }
}
