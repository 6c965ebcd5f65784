//! Fetches the next rows from memory a little at a time, while the current ones are multiplied.
//! Left alone, a core waits for memory and then computes, and never does both.

use std::cell::Cell;

const LINE_BYTES: usize = 64;

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch of any address has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // Elsewhere, stable Rust has no such instruction.
    let _ = address;
}

/// Memory that will be wanted soon.
#[derive(Default)]
pub(crate) struct Ahead<'a> {
    spans: Vec<&'a [u8]>,
    /// What is left of the current span, and the next one's index.
    rest: Cell<(&'a [u8], usize)>,
}

impl<'a> Ahead<'a> {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.rest.take();
    }

    pub fn push(&mut self, span: &'a [u8]) {
        self.spans.push(span);
    }

    /// Hands out the bytes of up to so many f64; fewer at the end of a span.
    #[inline(always)]
    fn take(&self, values: usize) -> &'a [u8] {
        if values == 0 {
            return &[];
        }
        let (span, next) = match self.rest.get() {
            ([], next) => (self.spans.get(next).copied().unwrap_or_default(), next + 1),
            rest => rest,
        };
        let (now, later) = span.split_at(span.len().min(8 * values));
        self.rest.set((later, next));
        now
    }

    /// Starts to fetch the next values.
    #[inline(always)]
    pub fn fetch(&self, values: usize) {
        let bytes = self.take(values);
        (0..bytes.len().div_ceil(LINE_BYTES)).for_each(|line| prefetch(bytes.as_ptr().wrapping_add(line * LINE_BYTES)));
    }

    /// For a loop that fetches the next values over so many iterations: its first address and its step.
    #[inline(always)]
    pub fn over_loop(&self, values: usize, iterations: usize) -> (*const u8, usize) {
        match self.take(values) {
            [] => (std::ptr::from_ref(self).cast(), 0),
            // For a few iterations, the division would cost more than it saves.
            bytes if iterations < 16 => (bytes.as_ptr(), LINE_BYTES),
            bytes => (bytes.as_ptr(), bytes.len().div_ceil(iterations)),
        }
    }
}
