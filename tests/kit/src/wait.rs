//! Waiting on conditions, with a deadline that only a broken system misses.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// Generous, so that a busy machine fails nothing.
pub const DEADLINE: Duration = Duration::from_secs(20);

/// Polls until `condition` holds. Panics with `what` after [`DEADLINE`].
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    some(what, DEADLINE, async || condition().await.then_some(())).await;
}

/// Polls until `attempt` gives a value. Panics with `what` after `limit`.
pub async fn some<T>(
    what: &str,
    limit: Duration,
    mut attempt: impl AsyncFnMut() -> Option<T>,
) -> T {
    within(what, limit, async {
        loop {
            if let Some(value) = attempt().await {
                return value;
            }
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// Awaits `future`. Panics with `what` after `limit`.
pub async fn within<T>(what: &str, limit: Duration, future: impl Future<Output = T>) -> T {
    match timeout(limit, future).await {
        Ok(value) => value,
        Err(_) => panic!("waited {limit:?} in vain for: {what}"),
    }
}
