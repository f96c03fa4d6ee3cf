//! Cuts a watch's bytes into whole events. Chunks fall anywhere; an event that lies within one
//! chunk is not copied.

use std::mem;

use bytes::Bytes;
use memchr::memchr;

use super::event::Format;

/// client-go refuses anything larger.
pub const LARGEST_EVENT: usize = 16 << 20;

#[derive(Debug)]
pub struct Framer {
    format: Format,
    /// The start of an event, from earlier chunks.
    partial: Vec<u8>,
    chunk: Bytes,
}

impl Framer {
    pub fn new(format: Format) -> Self {
        Self { format, partial: Vec::new(), chunk: Bytes::new() }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// Call only after [`Self::next_frame`] returned `None`.
    pub fn push(&mut self, chunk: Bytes) {
        debug_assert!(self.chunk.is_empty());
        self.chunk = chunk;
    }

    pub fn next_frame(&mut self) -> Option<Bytes> {
        // Taken, because even an empty slice would keep the connection's read buffer alive.
        let mut chunk = mem::take(&mut self.chunk);
        let Some(end) = self.end_of_event(&chunk) else {
            self.partial.extend_from_slice(&chunk);
            return None;
        };
        if end < chunk.len() {
            self.chunk = chunk.split_off(end);
        }
        if self.partial.is_empty() {
            return Some(chunk);
        }
        self.partial.extend_from_slice(&chunk);
        Some(mem::take(&mut self.partial).into())
    }

    pub fn overflows(&self) -> bool {
        self.partial.len() > LARGEST_EVENT
    }

    /// What has not been handed out.
    pub fn into_rest(mut self) -> Bytes {
        self.partial.extend_from_slice(&self.chunk);
        self.partial.into()
    }

    fn end_of_event(&self, chunk: &[u8]) -> Option<usize> {
        match self.format {
            // The apiserver ends each event with a line feed, and a JSON string cannot hold one.
            Format::Json => memchr(b'\n', chunk).map(|at| at + 1),
            Format::Protobuf => {
                let mut prefix = self.partial.iter().chain(chunk);
                let length =
                    (0..4).try_fold(0, |n, _| Some(n << 8 | usize::from(*prefix.next()?)))?;
                let end = length.saturating_add(4) - self.partial.len();
                (end <= chunk.len()).then_some(end)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::kube::event::Event;
    use crate::testing::{encode_event, seeded, version};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_split_cut_anywhere_gives_the_whole_events_before_the_cut(
            format in prop_oneof![Just(Format::Json), Just(Format::Protobuf)],
            notes in prop::collection::vec(r#"[a\n"\\{}\x00]{0,200}"#, 1..8),
            splits in prop::collection::vec(any::<Index>(), 0..40),
            cut: Index,
        ) {
            let frames: Vec<_> = (1..).zip(&notes)
                .map(|(n, note)| encode_event(format, Event::Added(version(n)), note))
                .collect();
            let stream = frames.concat();
            let stream = &stream[..cut.index(stream.len() + 1)];
            let mut edges: Vec<_> = splits.iter().map(|at| at.index(stream.len() + 1)).collect();
            edges.extend([0, stream.len()]);
            edges.sort_unstable();

            let mut framer = Framer::new(format);
            let mut delivered = Vec::new();
            for edge in edges.windows(2) {
                framer.push(Bytes::copy_from_slice(&stream[edge[0]..edge[1]]));
                delivered.extend(std::iter::from_fn(|| framer.next_frame()));
            }

            let whole = (0..=frames.len()).rfind(|&n| frames[..n].concat().len() <= stream.len());
            prop_assert_eq!(&delivered, &frames[..whole.unwrap()]);
            prop_assert_eq!([delivered.concat(), framer.into_rest().to_vec()].concat(), stream);
        }
    }

    #[test]
    fn an_endless_event_overflows() {
        let mut framer = Framer::new(Format::Json);
        for (length, overflows) in [(LARGEST_EVENT, false), (1, true)] {
            framer.push(vec![b'x'; length].into());
            assert_eq!((framer.next_frame(), framer.overflows()), (None, overflows));
        }
    }
}
