//! Has glibc return freed memory to the system by the clock. Left alone, it does so several times in
//! each large list, only to fault the pages in again; yet it keeps the peak of a failover or a flood
//! for as long as one allocation above it lives.

use std::ffi::c_int;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use libc::{M_MMAP_THRESHOLD, M_TOP_PAD, M_TRIM_THRESHOLD};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::buffer;

/// It sets no limit on arenas. In an arena shared with a data thread, each small part of a config that
/// was reloaded under load would hold a page.
pub fn configure() {
    mallopt(M_TRIM_THRESHOLD, SLACK);
    // glibc no longer adapts this one once the other is set. Its own rule is half.
    mallopt(M_MMAP_THRESHOLD, SLACK / 2);
}

/// `runtimes` are those of all lasting threads.
pub async fn keep_trimmed(runtimes: Vec<Handle>) {
    loop {
        sleep(INTERVAL).await;
        trim(&runtimes).await;
    }
}

async fn trim(runtimes: &[Handle]) {
    // In a task of its own, since tokio panics if the system refuses it a thread.
    let _ = tokio::spawn(trim_threads(runtimes.to_vec())).await;
    malloc_trim(0);
}

/// Releases what `malloc_trim` skips: each thread's cache, and the free end of its arena.
async fn trim_threads(runtimes: Vec<Handle>) {
    let take_blocks = || (take_cached_blocks(), Vec::with_capacity(LARGE_BLOCK));
    let mut blocks = Vec::new();
    for runtime in runtimes {
        let take = async move {
            buffer::free_spares();
            take_blocks()
        };
        blocks.extend(runtime.spawn(take).await);
    }
    let free = move || {
        let (cached, large) = blocks.into_iter().chain([take_blocks()]).unzip();
        free_uncached(cached);
        shrink_arenas(large);
    };
    let _ = spawn_blocking(free).await;
}

/// After a peak the cached blocks lie all over the heap, and hold about 1 MiB of pages for each thread.
/// Only a thread's exit empties its cache, so they are freed on a thread that exits.
fn free_uncached(blocks: Vec<Vec<[Vec<u8>; 7]>>) {
    let _ = thread::Builder::new().spawn(|| drop(blocks)).map(JoinHandle::join);
}

/// Each thread's arena would keep up to [`SLACK`] for as long as it is at rest. glibc shrinks one only as
/// it frees a large block there, and only past the thresholds.
fn shrink_arenas(large_blocks: Vec<Vec<u8>>) {
    mallopt(M_TRIM_THRESHOLD, 0);
    mallopt(M_TOP_PAD, 0);
    drop(large_blocks);
    mallopt(M_TOP_PAD, DEFAULT_TOP_PAD);
    mallopt(M_TRIM_THRESHOLD, SLACK);
}

/// Up to 2.42, glibc caches seven blocks of each of these sizes. Later ones keep more, which stay.
fn take_cached_blocks() -> Vec<[Vec<u8>; 7]> {
    (24..=1032).step_by(16).map(|size| std::array::from_fn(|_| Vec::with_capacity(size))).collect()
}

// SAFETY: these are glibc's signatures. Neither has preconditions, and no crate offers them as safe.
// Other arenas read the settings without `mallopt`'s lock. Those that change while threads run are
// single words, which only say how much to map or return, and any mix of their values is valid.
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    safe fn malloc_trim(pad: usize) -> c_int;
}

/// Free memory that may stay until the next trim: the windows of a few lists.
const SLACK: c_int = 4 << 20;
const INTERVAL: Duration = Duration::from_secs(10);
/// glibc's `FASTBIN_CONSOLIDATION_THRESHOLD`.
const LARGE_BLOCK: usize = 64 << 10;
const DEFAULT_TOP_PAD: c_int = 128 << 10;

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, fs, future};

    use tokio::runtime::Builder;

    use super::*;
    use crate::net::buffer::Buffer;

    #[tokio::test]
    async fn another_threads_slack_stays_until_a_trim_and_no_longer() {
        if !is_alone_in_process() {
            return;
        }
        configure();
        let runtime = Builder::new_current_thread().build().unwrap();
        let other = [runtime.handle().clone()];
        thread::spawn(move || runtime.block_on(future::pending::<()>()));
        // It must put the thresholds back.
        trim(&other).await;

        let (at_rest, peak) = (anonymous_kib(), 3 << 10);
        let fill = async move { drop(vec![vec![1_u8; 4 << 10]; peak / 4]) };
        other[0].spawn(fill).await.unwrap();
        assert!(anonymous_kib() > at_rest + peak * 2 / 3);
        trim(&other).await;
        assert!(anonymous_kib() < at_rest + peak / 3);
    }

    /// If other tests share this heap, it runs the calling test in a new process and returns false.
    fn is_alone_in_process() -> bool {
        const ALONE: &str = "APILANE_TEST_ALONE";
        if env::var_os(ALONE).is_some() {
            return true;
        }
        let mut test = Command::new(env::current_exe().unwrap());
        test.args(["--exact", thread::current().name().unwrap()]).env(ALONE, "1");
        let report = String::from_utf8(test.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{report}");
        false
    }

    fn anonymous_kib() -> usize {
        let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let rest = totals.split_once("Anonymous:").unwrap().1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    #[tokio::test]
    async fn spare_buffers_are_freed_and_one_in_use_keeps_its_bytes() {
        let mut buffers = [b'a', b'b'].map(|byte| {
            let mut buffer = Buffer::default();
            buffer.room()[0] = byte;
            buffer.filled(1);
            buffer
        });
        buffers[0].consumed(1);
        assert_eq!(buffer::spares(), 1);

        trim(&[Handle::current()]).await;
        assert_eq!((buffer::spares(), buffers[1].unread()), (0, &b"b"[..]));
    }

    #[test]
    fn the_blocks_that_a_thread_has_just_freed_are_the_ones_taken() {
        for size in [24, 504, 1032] {
            // Other tests have used this heap. Filling the cache makes its state known: the next
            // seven blocks empty it, and so they are the ones that it holds once they are freed.
            let (mut exact, mut larger) = (Vec::with_capacity(7), Vec::new());
            while exact.len() < 7 {
                let mut block = Vec::<u8>::with_capacity(size);
                // SAFETY: the block is a live allocation of glibc's.
                #[allow(unsafe_code)]
                let usable = unsafe { libc::malloc_usable_size(block.as_mut_ptr().cast()) };
                if usable == size { exact.push(block) } else { larger.push(block) }
            }
            exact.clear();

            let blocks: [Vec<u8>; 7] = std::array::from_fn(|_| Vec::with_capacity(size));
            let freed = blocks.map(|block| block.as_ptr());
            let taken = take_cached_blocks();
            let is_taken = |freed| taken.iter().flatten().any(|block| block.as_ptr() == freed);
            assert!(freed.into_iter().all(is_taken), "{size}");
        }
    }
}
