//! Returns freed memory to the system. glibc otherwise keeps the peak of a failover or a flood for
//! as long as one allocation above it lives.

use std::time::Duration;

use tokio::time::sleep;

pub async fn keep_trimmed() {
    loop {
        sleep(INTERVAL).await;
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    }
}

// SAFETY: this is glibc's signature, and it has no preconditions. No crate offers it as safe.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

const INTERVAL: Duration = Duration::from_secs(10);
