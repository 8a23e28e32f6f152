// RUN: OPT --fuse-attention | filecheck %s

%q = pd_op.data() {name = "q"} : tensor<2x2x6x4xf32>
%k = pd_op.data() {name = "k"} : tensor<2x2x6x4xf32>
%v = pd_op.data() {name = "v"} : tensor<2x2x6x4xf32>
%sink = pd_op.data() {name = "sink"} : tensor<2x2x6x1xf32>
%scores = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x2x6x6xf32>
%axis = pd_op.full() {value = 3} : tensor<1xi32>
%parts = pir.combine(%scores, %sink) : !pir.list<[tensor<2x2x6x6xf32>, tensor<2x2x6x1xf32>]>
%logits = pd_op.concat(%parts, %axis) : tensor<2x2x6x7xf32>
%all = pd_op.softmax(%logits) {axis = -1} : tensor<2x2x6x7xf32>
%start = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%end = pd_op.full_int_array() {value = [6]} : tensor<1xi64>
%weights = pd_op.slice(%all, %start, %end) {axes = [3]} : tensor<2x2x6x6xf32>
%out = pd_op.matmul(%weights, %v) : tensor<2x2x6x4xf32>
pir.shadow_output(%out) {output_name = "out"}

// CHECK: pir.combine(%q, %sink)
// CHECK: pd_op.flash_attn({{.*}}has_sink = true
// CHECK-NOT: pd_op.softmax
