// Generated from the rule sgd. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;

  struct Coefficients {
    float grad_factor_;
    float early_decay_;
    bool has_early_decay_;
    float late_decay_;
    bool has_late_decay_;
    float lr_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double wd_after_momentum_ = tensor.option(4);
    const double weight_decay_ = tensor.option(5);
    const double early_decay_ = select(wd_after_momentum_ != 0.0, 0.0, weight_decay_);
    const double late_decay_ = select(wd_after_momentum_ != 0.0, weight_decay_, 0.0);
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double padded_norm_ = grad_norm_ + 1e-06;
    const double clip_ = select(max_grad_norm_ != 0.0, select(padded_norm_ <= max_grad_norm_, 1.0, select(max_grad_norm_ < padded_norm_, max_grad_norm_ / padded_norm_, 0.0)), 1.0);
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double padded_norm_2_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_2_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_2_, max_tensor_grad_norm_ / padded_norm_2_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    const double lr_ = tensor.option(6);
    k.grad_factor_ = float(grad_factor_);
    k.early_decay_ = float(early_decay_);
    k.has_early_decay_ = early_decay_ != 0.0;
    k.late_decay_ = float(late_decay_);
    k.has_late_decay_ = late_decay_ != 0.0;
    k.lr_ = float(lr_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats param_ = x[0];
    const Floats d_ = select(k.has_early_decay_, scaled_grad_ + k.early_decay_ * param_, scaled_grad_);
    const Floats new_param_ = param_ - k.lr_ * select(k.has_late_decay_, d_ + k.late_decay_ * param_, d_);
    x[0] = new_param_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_sgd_per_tensor_0, fusedopt_sgd_elementwise_0)

}  // namespace fusedopt
