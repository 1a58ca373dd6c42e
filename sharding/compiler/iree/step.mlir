// What `one_submission.py` adds to a module: one command buffer for a whole call, a memory pool, and
// the state of collectives on the device. docs/deployment.md describes the public functions.

util.global private mutable @step_commands : !hal.command_buffer
util.global private mutable @step_begun_by_host = false  // the host called `step_begin`, and will call `step_finish`
util.global private mutable @step_is_repeatable = true  // no part of the step was submitted early
util.global private mutable @step_channel : !hal.channel
util.global private mutable @step_ranks = 0 : index  // 0 until the ranks are connected
util.global private mutable @step_communicator_high = 0 : index
util.global private mutable @step_communicator_low = 0 : index

// The pool's blocks, their sizes, and their reference counts.
util.global private mutable @step_blocks : !util.list<!hal.buffer>
util.global private mutable @step_sizes : !util.list<i64>
util.global private mutable @step_refcounts : !util.list<i32>

util.initializer {
  %blocks = util.list.create : !util.list<!hal.buffer>
  %sizes = util.list.create : !util.list<i64>
  %refcounts = util.list.create : !util.list<i32>
  util.global.store %blocks, @step_blocks : !util.list<!hal.buffer>
  util.global.store %sizes, @step_sizes : !util.list<i64>
  util.global.store %refcounts, @step_refcounts : !util.list<i32>
  util.return
}

util.func private @step_allocate(%size: index, %type: i32, %usage: i32) -> !hal.buffer {
  %any = arith.constant -1 : i64
  %device = util.global.load @__device_0 : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %buffer = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage) : !hal.buffer{%size}
  util.return %buffer : !hal.buffer
}

// Gives the smallest free block that fits, with one reference. A block that is far too large is passed over, or a
// layer's small result would keep it from the next layer. If none fits, a new one replaces the largest that is too small.
util.func private @step_acquire(%wanted: index) -> !hal.buffer attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %unreferenced = arith.constant 0 : i32
  %one_reference = arith.constant 1 : i32
  %none = arith.constant -1 : i64
  %huge = arith.constant 4611686018427387904 : i64
  %blocks = util.global.load @step_blocks : !util.list<!hal.buffer>
  %sizes = util.global.load @step_sizes : !util.list<i64>
  %refcounts = util.global.load @step_refcounts : !util.list<i32>
  %count = util.list.size %sizes : !util.list<i64>
  %exact = arith.index_cast %wanted : index to i64
  %byte = arith.constant 1 : i64
  %needed = arith.maxsi %exact, %byte : i64
  %granule = arith.constant 65536 : i64
  %four = arith.constant 4 : i64
  %rounded = util.align %needed, %granule : i64
  %size_limit = arith.muli %rounded, %four : i64
  %best:2 = scf.for %at = %c0 to %count step %c1 iter_args(%best_index = %count, %best_score = %none) -> (index, i64) {
    %size = util.list.get %sizes[%at] : !util.list<i64>
    %references = util.list.get %refcounts[%at] : !util.list<i32>
    %is_free = arith.cmpi eq, %references, %unreferenced : i32
    %fits = arith.cmpi sge, %size, %needed : i64
    %fit_score = arith.subi %huge, %size : i64
    %score = arith.select %fits, %fit_score, %size : i64
    %is_better = arith.cmpi sgt, %score, %best_score : i64
    %within_limit = arith.cmpi sle, %size, %size_limit : i64
    %is_candidate = arith.andi %is_free, %within_limit : i1
    %wins = arith.andi %is_candidate, %is_better : i1
    %next_index = arith.select %wins, %at, %best_index : index
    %next_score = arith.select %wins, %score, %best_score : i64
    scf.yield %next_index, %next_score : index, i64
  }
  %is_new = arith.cmpi eq, %best#0, %count : index
  scf.if %is_new {
    %more = arith.addi %count, %c1 : index
    util.list.resize %blocks, %more : !util.list<!hal.buffer>
    util.list.resize %sizes, %more : !util.list<i64>
    util.list.resize %refcounts, %more : !util.list<i32>
  }
  %block_size = util.list.get %sizes[%best#0] : !util.list<i64>
  %is_small = arith.cmpi slt, %block_size, %needed : i64
  scf.if %is_small {
    // A block has an eighth to spare, as sizes creep up from step to step.
    %three = arith.constant 3 : i64
    %spare = arith.shrui %needed, %three : i64
    %padded = arith.addi %needed, %spare : i64
    %size = util.align %padded, %granule : i64
    %length = arith.index_cast %size : i64 to index
    %type = hal.memory_type<"DeviceLocal"> : i32
    %usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
    %block = util.call @step_allocate(%length, %type, %usage) : (index, i32, i32) -> !hal.buffer
    util.list.set %blocks[%best#0], %block : !util.list<!hal.buffer>
    util.list.set %sizes[%best#0], %size : !util.list<i64>
  }
  util.list.set %refcounts[%best#0], %one_reference : !util.list<i32>
  %acquired = util.list.get %blocks[%best#0] : !util.list<!hal.buffer>
  util.return %acquired : !hal.buffer
}

// Changes a block's reference count. A buffer that is not a block of the pool is ignored.
util.func private @step_add_references(%buffer: !hal.buffer, %change: i32) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %blocks = util.global.load @step_blocks : !util.list<!hal.buffer>
  %refcounts = util.global.load @step_refcounts : !util.list<i32>
  %count = util.list.size %refcounts : !util.list<i32>
  scf.for %at = %c0 to %count step %c1 {
    %block = util.list.get %blocks[%at] : !util.list<!hal.buffer>
    %matches = util.cmp.eq %block, %buffer : !hal.buffer
    scf.if %matches {
      %before = util.list.get %refcounts[%at] : !util.list<i32>
      %after = arith.addi %before, %change : i32
      util.list.set %refcounts[%at], %after : !util.list<i32>
    }
  }
  util.return
}

util.func private @step_retain(%buffer: !hal.buffer) {
  %one = arith.constant 1 : i32
  util.call @step_add_references(%buffer, %one) : (!hal.buffer, i32) -> ()
  util.return
}

util.func private @step_release(%buffer: !hal.buffer) {
  %minus_one = arith.constant -1 : i32
  util.call @step_add_references(%buffer, %minus_one) : (!hal.buffer, i32) -> ()
  util.return
}

// Drops all references. Blocks that `hold_results`, which the host keeps, leave the pool.
util.func private @step_free_all(%hold_results: i1) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %unreferenced = arith.constant 0 : i32
  %empty = arith.constant 0 : i64
  %null = util.null : !hal.buffer
  %blocks = util.global.load @step_blocks : !util.list<!hal.buffer>
  %sizes = util.global.load @step_sizes : !util.list<i64>
  %refcounts = util.global.load @step_refcounts : !util.list<i32>
  %count = util.list.size %refcounts : !util.list<i32>
  scf.for %at = %c0 to %count step %c1 {
    %references = util.list.get %refcounts[%at] : !util.list<i32>
    %is_used = arith.cmpi ne, %references, %unreferenced : i32
    %leaves = arith.andi %is_used, %hold_results : i1
    scf.if %leaves {
      util.list.set %blocks[%at], %null : !util.list<!hal.buffer>
      util.list.set %sizes[%at], %empty : !util.list<i64>
    }
    util.list.set %refcounts[%at], %unreferenced : !util.list<i32>
  }
  util.return
}

util.func private @step_open() {
  %any = arith.constant -1 : i64
  %device = util.global.load @__device_0 : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
  util.global.store %commands, @step_commands : !hal.command_buffer
  util.return
}

util.func private @step_barrier() {
  %commands = util.global.load @step_commands : !hal.command_buffer
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")
  util.return
}

util.func public @step_begin() attributes {inlining_policy = #util.inline.never} {
  %no = arith.constant false
  %yes = arith.constant true
  util.call @step_free_all(%no) : (i1) -> ()
  util.call @step_open() : () -> ()
  util.global.store %yes, @step_begun_by_host : i1
  util.global.store %yes, @step_is_repeatable : i1
  util.return
}

util.func public @step_copy(%source: !hal.buffer, %from: index, %target: !hal.buffer, %to: index, %length: index) {
  %commands = util.global.load @step_commands : !hal.command_buffer
  hal.command_buffer.copy_buffer<%commands : !hal.command_buffer> source(%source : !hal.buffer)[%from] target(%target : !hal.buffer)[%to] length(%length) flags("None")
  util.call @step_barrier() : () -> ()
  util.return
}

util.func public @step_repeat() attributes {inlining_policy = #util.inline.never} {
  %any = arith.constant -1 : i64
  %forever = arith.constant -1 : i32
  %now = util.null : !hal.fence
  %device = util.global.load @__device_0 : !hal.device
  %commands = util.global.load @step_commands : !hal.command_buffer
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done) commands(%commands) flags("None")
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the device could not finish the step"
  util.return
}

util.func private @step_submit() {
  %commands = util.global.load @step_commands : !hal.command_buffer
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  util.call @step_repeat() : () -> ()
  util.return
}

util.func public @step_finish() -> i1 {
  %no = arith.constant false
  util.global.store %no, @step_begun_by_host : i1
  util.call @step_submit() : () -> ()
  %is_repeatable = util.global.load @step_is_repeatable : i1
  util.return %is_repeatable : i1
}

// Runs the commands recorded so far, so that the host can read or write a buffer.
util.func private @step_flush() attributes {inlining_policy = #util.inline.never} {
  %no = arith.constant false
  util.global.store %no, @step_is_repeatable : i1
  util.call @step_submit() : () -> ()
  util.call @step_open() : () -> ()
  util.return
}

// Every entry starts and ends with these two. They make the call a step, unless the host has begun one.
util.func private @step_enter() attributes {inlining_policy = #util.inline.never} {
  %begun_by_host = util.global.load @step_begun_by_host : i1
  scf.if %begun_by_host {
  } else {
    %no = arith.constant false
    util.call @step_begin() : () -> ()
    util.global.store %no, @step_begun_by_host : i1
  }
  util.return
}

util.func private @step_leave() attributes {inlining_policy = #util.inline.never} {
  %begun_by_host = util.global.load @step_begun_by_host : i1
  scf.if %begun_by_host {
  } else {
    %yes = arith.constant true
    util.call @step_submit() : () -> ()
    util.call @step_free_all(%yes) : (i1) -> ()
  }
  util.return
}

util.func public @step_connect(%id: !util.buffer, %rank: i32, %ranks: i32) {
  %any = arith.constant -1 : i64
  %group = util.null : !util.buffer
  %device = util.global.load @__device_0 : !hal.device
  %channel = hal.channel.create device(%device : !hal.device) affinity(%any) flags("None") id(%id) group(%group) rank(%rank) count(%ranks) : !hal.channel
  %count = arith.index_cast %ranks : i32 to index
  util.global.store %channel, @step_channel : !hal.channel
  util.global.store %count, @step_ranks : index
  util.return
}

// Connects CPU ranks, in place of `step_connect`. The communicator's address in shared memory comes in two parts.
util.func public @step_meet(%high: i32, %low: i32, %ranks: i32) {
  %high_part = arith.index_cast %high : i32 to index
  %low_part = arith.index_cast %low : i32 to index
  %count = arith.index_cast %ranks : i32 to index
  util.global.store %high_part, @step_communicator_high : index
  util.global.store %low_part, @step_communicator_low : index
  util.global.store %count, @step_ranks : index
  util.return
}

util.func public @step_disconnect() {
  %c0 = arith.constant 0 : index
  %no_commands = util.null : !hal.command_buffer
  %no_channel = util.null : !hal.channel
  util.global.store %c0, @step_ranks : index
  util.global.store %no_commands, @step_commands : !hal.command_buffer
  util.global.store %no_channel, @step_channel : !hal.channel
  util.return
}
