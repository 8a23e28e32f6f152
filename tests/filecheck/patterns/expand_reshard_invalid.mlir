// RUN: not PATTERN=ExpandReshard 2>&1 | filecheck %s

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<?x4xf32, #mesh, [shard(1)]>
%0 = dist.reshard(%x) : !dist.tensor<?x4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: its size is dynamic
